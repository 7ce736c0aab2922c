{{- if .Values.grafanaDashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $name := printf "%s-dashboard" (include "ipamgc.fullname" .) }}
  {{- include "ipamgc.metadata" (list . (merge (dict "name" $name) .Values.grafanaDashboard)) | nindent 2 }}
data:
  ipamgc.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
