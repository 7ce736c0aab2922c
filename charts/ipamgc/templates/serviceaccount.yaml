{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "ipamgc.metadata" (list . .Values.serviceAccount) | nindent 2 }}
{{- end }}
