{{- $etcd := include "ipamgc.etcd" . | fromYaml }}
{{- $env := $etcd.env | default list }}
{{- $volumes := $etcd.volumes | default list }}
{{- $mounts := $etcd.volumeMounts | default list }}
{{- with (.Values.apiServer).host }}
{{- $env = append $env (dict "name" "KUBERNETES_SERVICE_HOST" "value" .) }}
{{- $env = append $env (dict "name" "KUBERNETES_SERVICE_PORT" "value" (include "ipamgc.apiServerPort" $)) }}
{{- end }}
{{- /* For the cache. With no sizeLimit, since the kubelet would evict the pod for passing it. */}}
{{- $volumes = append $volumes (dict "name" "cache" "emptyDir" dict) }}
{{- $mounts = append $mounts (dict "name" "cache" "mountPath" "/var/tmp") }}
{{- $debugListen := include "ipamgc.debugListen" . }}
{{- if hasPrefix "unix:/run/ipamgc/" $debugListen }}
{{- $volumes = append $volumes (dict "name" "debug-socket" "emptyDir" (dict "medium" "Memory" "sizeLimit" "1Mi")) }}
{{- $mounts = append $mounts (dict "name" "debug-socket" "mountPath" "/run/ipamgc") }}
{{- end }}
{{- /*
On the pod network it could not work on such a node, so it must not be scheduled there. Kubernetes
still moves it off a node that stays NotReady for five minutes, in case the runtime is at fault.
*/}}
{{- $tolerations := .Values.tolerations | default list }}
{{- if .Values.hostNetwork }}
{{- range $key := list "node.kubernetes.io/not-ready" "node.kubernetes.io/network-unavailable" }}
{{- $tolerations = append $tolerations (dict "key" $key "operator" "Exists" "effect" "NoSchedule") | uniq }}
{{- end }}
{{- end }}
{{- /* A user without a group would run in root's. */}}
{{- $security := .Values.podSecurityContext | default dict }}
{{- if and (hasKey $security "runAsUser") (not (hasKey $security "runAsGroup")) }}
{{- $security = set (deepCopy $security) "runAsGroup" 65532 }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ipamgc.metadata" (list . (dict "annotations" .Values.deploymentAnnotations)) | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  {{- if .Values.hostNetwork }}
  # Two pods on one node would want the same port.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  {{- end }}
  selector:
    matchLabels:
      {{- include "ipamgc.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "ipamgc.labels" (list . .Values.podLabels) | nindent 8 }}
      {{- /* Otherwise the cluster autoscaler keeps a node for the sake of an emptyDir on disk. */}}
      {{- $evictable := dict "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" "cache" }}
      annotations:
        {{- merge (deepCopy (.Values.podAnnotations | default dict)) $evictable | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "ipamgc.serviceAccountName" . | quote }}
      terminationGracePeriodSeconds: 15
      enableServiceLinks: false
      {{- $optional := pick .Values "hostNetwork" "dnsPolicy" "priorityClassName" "imagePullSecrets" "nodeSelector" "affinity" "topologySpreadConstraints" }}
      {{- $_ := set $optional "tolerations" $tolerations }}
      {{- $_ := set $optional "securityContext" $security }}
      {{- $_ := set $optional "volumes" (concat $volumes (.Values.extraVolumes | default list)) }}
      {{- range $field, $value := $optional }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if and (gt (int .Values.replicaCount) 1) (not .Values.affinity) }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "ipamgc.selectorLabels" . | nindent 20 }}
      {{- end }}
      containers:
        - name: ipamgc
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --listen=:{{ .Values.containerPort }}
            - {{ printf "--debug-listen=%s" $debugListen | quote }}
            - --namespace={{ .Release.Namespace }}
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.manageConfig }}
            - --managed-config={{ include "ipamgc.configMapName" . }}
            {{- else if .Values.config }}
            - {{ printf "--initial-config=%s" (toJson .Values.config) | quote }}
            {{- end }}
            {{- if .Values.logAllocations }}
            - --log-allocations
            {{- end }}
            {{- if not (include "ipamgc.podEvents" .) }}
            - --no-pod-events
            {{- end }}
            {{- if .Values.calicoMetrics }}
            - --calico-metrics
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.containerPort }}
          {{- $optional := pick .Values "resources" "securityContext" "livenessProbe" "readinessProbe" }}
          {{- $_ := set $optional "env" (concat $env (.Values.env | default list) (.Values.extraEnv | default list)) }}
          {{- $_ := set $optional "volumeMounts" (concat $mounts (.Values.extraVolumeMounts | default list)) }}
          {{- range $field, $value := $optional }}
          {{- if $value }}
          {{- dict $field $value | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
