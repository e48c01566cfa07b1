{{/* An init container that always restarts gets SIGTERM only once the daemon has exited. */}}
{{- define "leasehold.sidecar" -}}
{{- $sidecar := .Values.sidecar }}
{{- if not (or $sidecar.image $sidecar.command) }}
  {{- fail "sidecar: give an image, or a command to run in the daemon's image" }}
{{- end -}}
- name: handler
  restartPolicy: Always
  image: {{ $sidecar.image | default (include "leasehold.image" .) | quote }}
  imagePullPolicy: {{ $sidecar.pullPolicy | default .Values.image.pullPolicy }}
  securityContext: {{- toYaml .Values.securityContext | nindent 4 }}
  {{- range $key := list "command" "args" "env" "envFrom" "resources" "livenessProbe" }}
  {{- with get $sidecar $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  startupProbe:
    {{- with $sidecar.startupProbe }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    tcpSocket: {port: {{ $sidecar.port }}}
    periodSeconds: 1
    failureThreshold: 120
    {{- end }}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
    {{- if .Values.handlerFiles }}
    - {name: handlers, mountPath: /handlers, readOnly: true}
    {{- end }}
    {{- with $sidecar.volumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
