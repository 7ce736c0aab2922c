apiVersion: v1
kind: Service
metadata:
  {{- include "ipamgc.metadata" (list . .Values.service) | nindent 2 }}
spec:
  selector:
    {{- include "ipamgc.selectorLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
