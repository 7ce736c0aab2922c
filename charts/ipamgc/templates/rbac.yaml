{{- if and .Values.rbac.readOnly (eq (toString .Values.config.dryRun) "false") }}
{{- fail "rbac.readOnly forbids the writes that config.dryRun=false asks for: choose one" }}
{{- end }}
{{- if and .Values.rbac.readOnly (.Values.etcd).enabled (not (.Values.etcd).userSecret) }}
{{- fail "rbac.readOnly cannot stop writes to etcd: name a read-only etcd user in etcd.userSecret" }}
{{- end }}
{{- if .Values.rbac.create }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "ipamgc.metadata" (list . (dict "clusterScoped" true)) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [ipamblocks, ipamhandles, blockaffinities]
    {{- if or .Values.rbac.readOnly (.Values.etcd).enabled }}
    verbs: [get, list, watch]
    {{- else }}
    # Repair needs create, and can be turned on in the IPAMGCConfig without an upgrade.
    verbs: [get, list, watch, create, update, delete]
    {{- end }}
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [clusterinformations]
    verbs: [get, list, watch]
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [ippools, ipreservations, ipamconfigs, ipamconfigurations]
    verbs: [list, watch]
  {{- if not (or .Values.rbac.readOnly (.Values.etcd).enabled) }}
  # To blank the address annotation of a lost sandbox, as the CNI plugin's DEL does.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- end }}
  # To see a pool that overlaps the Service range.
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  # To prove that a VM is gone.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances]
    verbs: [get]
  # These two tell whether the cluster uses host-local IPAM.
  - apiGroups: [operator.tigera.io]
    resources: [installations]
    resourceNames: [default]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [calico-node]
    verbs: [get]
  - apiGroups: [ipamgc.io]
    resources: [ipamgcconfigs]
    verbs: [get, list, watch, create]
  - apiGroups: [ipamgc.io]
    resources: [ipamgcconfigs/status]
    resourceNames: [default]
    verbs: [patch]
  {{- if .Values.manageConfig }}
  - apiGroups: [ipamgc.io]
    resources: [ipamgcconfigs]
    resourceNames: [default]
    verbs: [update]
  {{- end }}
  {{- if include "ipamgc.podEvents" . }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ipamgc.metadata" (list . dict) | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [ipamgc]
    verbs: [get, update]
  {{- if .Values.manageConfig }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "ipamgc.configMapName" . | quote }}]
    verbs: [get]
  {{- end }}
---
{{ include "ipamgc.binding" (list . "ClusterRole" (dict "clusterScoped" true)) }}
---
{{ include "ipamgc.binding" (list . "Role" dict) }}
{{- $leases := dict "name" (printf "%s-node-leases" (include "ipamgc.fullname" .)) "namespace" "kube-node-lease" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ipamgc.metadata" (list . $leases) | nindent 2 }}
rules:
  # Nothing is freed on a node until its Lease shows that it has been heard from.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
---
{{ include "ipamgc.binding" (list . "Role" $leases) }}
{{- if not (include "ipamgc.podEvents" .) }}
{{- $events := dict "name" (printf "%s-events" (include "ipamgc.fullname" .)) "namespace" "default" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ipamgc.metadata" (list . $events) | nindent 2 }}
rules:
  # Kubernetes keeps the Events of a cluster-scoped object, such as the IPAMGCConfig, here.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
{{ include "ipamgc.binding" (list . "Role" $events) }}
{{- end }}
{{- end }}
