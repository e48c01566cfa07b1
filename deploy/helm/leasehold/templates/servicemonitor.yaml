{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "leasehold.fullname" . }}
  {{- include "leasehold.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "leasehold.releaseLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      {{- pick .Values.serviceMonitor "interval" "relabelings" "metricRelabelings" | toYaml | nindent 6 }}
{{- end }}
