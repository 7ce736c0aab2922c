{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "ipamgc.metadata" (list . dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "ipamgc.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - {protocol: TCP, port: {{ .Values.containerPort }}}
      {{- with .Values.networkPolicy.metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  egress:
    {{- with .Values.networkPolicy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
        # Policy sees the API server's own port, not that of its Service.
        {{- range list 443 6443 (include "ipamgc.apiServerPort" . | int) | uniq }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
        {{- if (.Values.etcd).enabled }}
        - {protocol: TCP, port: 2379}
        {{- end }}
    {{- end }}
{{- end }}
