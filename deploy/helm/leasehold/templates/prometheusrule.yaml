{{- if .Values.prometheusRule.enabled }}
{{- $ours := include "leasehold.ownSeries" . }}
{{- $disabled := .Values.prometheusRule.disabledAlerts }}
{{- if and .Values.keda.enabled (not .Values.keda.minReplicas) }}
  {{- $disabled = append $disabled "LeaseholdAbsent" }}
{{- end }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- $unknown := $disabled }}
{{- range $group.rules }}
  {{- $unknown = without $unknown .alert }}
  {{- if not (has .alert $disabled) }}
    {{- $scoped := regexReplaceAll `(leasehold_\w+)` .expr (printf "${1}{%s}" $ours) | replace "}{" "," }}
    {{- $rules = append $rules (set . "expr" $scoped) }}
  {{- end }}
{{- end }}
{{- with $unknown }}{{ fail (printf "prometheusRule.disabledAlerts: there is no alert %q" (first .)) }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "leasehold.fullname" . }}
  {{- include "leasehold.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups: {{- set $group "rules" $rules | list | toYaml | nindent 4 }}
{{- end }}
