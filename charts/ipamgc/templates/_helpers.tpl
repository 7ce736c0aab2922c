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
