{{- if not (include "leasehold.ownFile" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "leasehold.fullname" . }}
  {{- include "leasehold.metadata" . | nindent 2 }}
data:
  leasehold.yaml: |
    {{- include "leasehold.config" . | fromJson | toYaml | nindent 4 }}
{{- end }}
