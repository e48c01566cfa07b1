{{/* Putting the binary into an image that has none. Neither image needs a shell. */}}

{{/* What `kubectl exec` runs. */}}
{{- define "leasehold.program" -}}
{{ .Values.inject.enabled | ternary "/opt/leasehold/leasehold" "leasehold" }}
{{- end }}

{{/* As an entry of `initContainers`; empty unless it is enabled. */}}
{{- define "leasehold.installer" -}}
{{- if .Values.inject.enabled -}}
- name: install-leasehold
  image: {{ required "inject.image: name an image that is built from leasehold's Dockerfile; `image` is then your own" .Values.inject.image | quote }}
  imagePullPolicy: {{ .Values.inject.pullPolicy }}
  args: [install, /opt/leasehold]
  securityContext: {{- toYaml .Values.securityContext | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  {{- include "leasehold.commandResources" . | nindent 2 }}
  volumeMounts:
    - {name: leasehold-binary, mountPath: /opt/leasehold}
    - {name: tmp, mountPath: /tmp}
{{- end }}
{{- end }}
