{{/*
`helm upgrade --reuse-values` keeps the defaults of the chart that it upgrades from. So any value
that chart 0.1.0 lacks may be absent, and the templates supply its default themselves.
*/}}

{{- define "ipamgc.name" -}}
{{- default .Chart.Name .Values.nameOverride | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "ipamgc.fullname" -}}
{{- $name := include "ipamgc.name" . }}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- default $joined .Values.fullnameOverride | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "ipamgc.selectorLabels" -}}
app.kubernetes.io/name: {{ include "ipamgc.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ extraLabels). The selector's labels cannot be overridden. */}}
{{- define "ipamgc.labels" -}}
{{- $root := first . }}
{{- $standard := dict
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_")
  "app.kubernetes.io/version" $root.Chart.AppVersion
  "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- merge (include "ipamgc.selectorLabels" $root | fromYaml) (last .) $root.Values.commonLabels $standard | toYaml }}
{{- end }}

{{/* Takes (list $ values), where values may hold namespace, labels, additionalLabels and annotations. */}}
{{- define "ipamgc.metadata" -}}
{{- $root := first . }}
{{- $values := last . -}}
name: {{ $values.name | default (include "ipamgc.fullname" $root) | quote }}
{{- if not $values.clusterScoped }}
namespace: {{ $values.namespace | default $root.Release.Namespace | quote }}
{{- end }}
labels:
  {{- include "ipamgc.labels" (list $root ($values.labels | default $values.additionalLabels | default dict)) | nindent 2 }}
{{- with $values.annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "ipamgc.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary (include "ipamgc.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{/* Takes (list $ kind metadata). Binds the role that has this metadata to the controller. */}}
{{- define "ipamgc.binding" -}}
{{- $root := first . }}
{{- $kind := index . 1 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "ipamgc.metadata" (list $root (last .)) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ (last .).name | default (include "ipamgc.fullname" $root) | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "ipamgc.serviceAccountName" $root | quote }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

{{- define "ipamgc.configMapName" -}}
{{- include "ipamgc.fullname" . }}-config
{{- end }}

{{/* Empty if they are off. */}}
{{- define "ipamgc.podEvents" -}}
{{- if ne (toString .Values.podEvents) "false" }}true{{ end }}
{{- end }}

{{- define "ipamgc.apiServerPort" -}}
{{- (.Values.apiServer).port | default 6443 }}
{{- end }}

{{- define "ipamgc.debugListen" -}}
{{- $shared := and .Values.hostNetwork (eq .Values.debugListen "127.0.0.1:6060") }}
{{- ternary "unix:/run/ipamgc/debug.sock" .Values.debugListen $shared }}
{{- end }}

{{/*
The name and namespace of an uninstalled release whose CRD was kept, or nothing. Helm refuses to
take over such a CRD, so this release uses it as it is.
*/}}
{{- define "ipamgc.formerCrdOwner" -}}
{{- $crd := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "ipamgcconfigs.ipamgc.io" }}
{{- $name := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $crd }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $crd }}
{{- if and $name $namespace (or (ne $name .Release.Name) (ne $namespace .Release.Namespace)) }}
{{- range (lookup "apps/v1" "Deployment" $namespace "").items }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) $name }}
{{- fail (printf "ipamgc already runs as release %s in namespace %s, and a cluster needs only one: uninstall that first" $name $namespace) }}
{{- end }}
{{- end }}
{{- printf "%s in namespace %s" $name $namespace }}
{{- end }}
{{- end }}

{{/* Takes (list wanted live prefix). Gives a line for each wanted field that is otherwise in live. */}}
{{- define "ipamgc.differences" -}}
{{- $live := index . 1 }}
{{- $prefix := last . }}
{{- range $field, $wanted := first . }}
{{- $actual := index $live $field }}
{{- if kindIs "map" $wanted }}
{{- include "ipamgc.differences" (list $wanted ($actual | default dict) (printf "%s%s." $prefix $field)) }}
{{- else if ne (toJson $wanted) (toJson $actual) }}
  {{ $prefix }}{{ $field }} is {{ toJson $wanted }} in the values, and {{ ternary (toJson $actual) "unset" (hasKey $live $field) }} in the cluster
{{- end }}
{{- end }}
{{- end }}
