{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "ipamgc.metadata" (list . .Values.prometheusRule) | nindent 2 }}
spec:
  {{- $values := .Values.prometheusRule }}
  {{- /* --reuse-values keeps the former default, a page that is gone. */}}
  {{- $page := ternary "docs/monitoring.md" $values.runbookUrl (eq $values.runbookUrl "docs/runbook.md") }}
  {{- $spec := .Files.Get "files/alerts.yaml" | fromYaml }}
  {{- range $group := $spec.groups }}
  {{- $rules := list }}
  {{- range $rule := $group.rules }}
  {{- $own := get ($values.alerts | default dict) ($rule.alert | default "") | default dict }}
  {{- if $rule.record }}
  {{- $rules = append $rules $rule }}
  {{- else if dig "enabled" true $own }}
  {{- $_ := set $rule "labels" (merge dict ($own.labels | default dict) ($values.alertLabels | default dict) $rule.labels) }}
  {{- $_ := set $rule "for" ($own.for | default $rule.for) }}
  {{- $_ := set $rule.annotations "runbook_url" (replace "docs/monitoring.md" $page $rule.annotations.runbook_url) }}
  {{- $rules = append $rules $rule }}
  {{- end }}
  {{- end }}
  {{- $_ := set $group "rules" $rules }}
  {{- end }}
  {{- toYaml $spec | nindent 2 }}
{{- end }}
