{{- if and .Values.crds.enabled (not (include "ipamgc.formerCrdOwner" .)) }}
{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- if .Values.crds.keep }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
{{- toYaml $crd }}
{{- end }}
