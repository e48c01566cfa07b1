{{- with .Values.handlerFiles }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "leasehold.fullname" $ }}-handlers
  {{- include "leasehold.metadata" $ | nindent 2 }}
data:
  {{- range $name, $text := . }}
  {{ toJson $name }}: {{ toJson $text }}
  {{- end }}
{{- end }}
