{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "leasehold.fullname" . }}
  {{- include "leasehold.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "leasehold.fullname" . }}
  {{- with .Values.autoscaling }}
  {{- if and $.Values.sidecar.enabled (not ($.Values.sidecar.resources.requests).cpu) }}
  {{- fail "autoscaling compares CPU use with every container's request; set sidecar.resources.requests.cpu" }}
  {{- end }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .targetCPUUtilizationPercentage }}}
  {{- with .behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
{{- end }}
