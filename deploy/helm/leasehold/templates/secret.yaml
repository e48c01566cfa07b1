{{- with (include "leasehold.resolved" . | fromJson).inline }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "leasehold.fullname" $ }}
  {{- include "leasehold.metadata" $ | nindent 2 }}
data:
  {{- range $name, $secret := . }}
  {{ $name }}: {{ b64enc $secret | quote }}
  {{- end }}
{{- end }}
