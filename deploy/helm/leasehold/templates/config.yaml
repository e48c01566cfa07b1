{{- with include "leasehold.configData" . | fromJson }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "leasehold.fullname" $ }}-config
  {{- include "leasehold.metadata" $ | nindent 2 }}
data:
  {{- range $name, $text := . }}
  {{ toJson $name }}: {{ b64enc $text | quote }}
  {{- end }}
{{- end }}
