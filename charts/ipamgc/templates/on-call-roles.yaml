{{- /* For people who run the commands. Neither role is bound to anyone. */}}
{{- if and .Values.rbac.create (ne (toString .Values.rbac.onCallRoles) "false") }}
{{- range $access := list "read" "write" }}
{{- $writes := eq $access "write" }}
{{- $name := printf "%s-%s" (include "ipamgc.fullname" $) $access }}
{{- $read := ternary "[get, list, watch]" "[get, list]" $writes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "ipamgc.metadata" (list $ (dict "name" $name "clusterScoped" true)) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces]
    verbs: {{ $read }}
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources:
      - ipamblocks
      - ipamhandles
      - blockaffinities
      - ippools
      - ipreservations
      - ipamconfigs
      - ipamconfigurations
      - clusterinformations
    verbs: {{ $read }}
  - apiGroups: [ipamgc.io]
    resources: [ipamgcconfigs]
    verbs: [get]
  # A ClusterRole cannot confine this to kube-node-lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances]
    verbs: [get]
  # To say whether Calico's own collector runs.
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [kubecontrollersconfigurations]
    verbs: [get]
  - apiGroups: [operator.tigera.io]
    resources: [installations]
    resourceNames: [default]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [calico-node]
    verbs: [get]
  # To say why a pod or a LoadBalancer Service waits.
  - apiGroups: [""]
    resources: [events, services]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  {{- if $writes }}
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [ipamblocks, ipamhandles, blockaffinities]
    verbs: [create, update, delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
{{- end }}
{{- end }}
