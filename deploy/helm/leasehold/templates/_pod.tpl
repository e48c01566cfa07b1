{{/* What the pods of workers, schedules and the test have in common. */}}

{{- define "leasehold.podSpec" -}}
{{- include "leasehold.checkSource" . -}}
serviceAccountName: {{ include "leasehold.serviceAccountName" . | quote }}
automountServiceAccountToken: {{ .Values.serviceAccount.automountToken }}
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
volumes:
  {{- if .Values.existingConfigMap.name }}
  - name: config
    configMap:
      name: {{ quote .Values.existingConfigMap.name }}
  {{- else if not .Values.configFile }}
  - name: config
    secret:
      secretName: {{ include "leasehold.fullname" . }}-config
      items: [{key: leasehold.yaml, path: leasehold.yaml}]
  {{- end }}
  {{- if .Values.inject.enabled }}
  - name: leasehold-binary
    emptyDir: {}
  {{- end }}
  - name: tmp
    emptyDir: {}
  {{- with include "leasehold.secretSources" . }}
  - name: secrets
    projected:
      sources: {{- . | nindent 8 }}
  {{- end }}
  {{- if .Values.handlerFiles }}
  - name: handlers
    configMap:
      name: {{ include "leasehold.fullname" . }}-handlers
      defaultMode: 365 # r-xr-xr-x
  {{- end }}
  {{- with .Values.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "leasehold.secretSources" -}}
{{- $sources := list }}
{{- if (include "leasehold.resolved" . | fromJson).inline }}
  {{- $sources = append $sources (dict "secret" (dict "name" (include "leasehold.fullname" .))) }}
{{- end }}
{{- $files := include "leasehold.databaseSecrets" . | fromJson }}
{{- range $file, $_ := include "leasehold.secretFileKeys" . | fromYaml }}
  {{- $_ = set $files $file (get $.Values.secrets $file) }}
{{- end }}
{{- range $file, $from := $files }}
  {{- if $from.name }}
    {{- $items := list (dict "key" $from.key "path" $file) }}
    {{- $sources = append $sources (dict "secret" (dict "name" $from.name "items" $items)) }}
  {{- end }}
{{- end }}
{{- with $sources }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* A container that runs a subcommand. Ends with `env`, so that its user can add to that. */}}
{{- define "leasehold.container" -}}
image: {{ include "leasehold.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- if or .Values.command .Values.inject.enabled }}
command: {{ .Values.command | default (list (include "leasehold.program" .)) | toJson }}
{{- end }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- if .Values.handlerFiles }}
workingDir: /handlers
{{- end }}
volumeMounts:
  {{- /* Whole folders, as a file that is mounted by subPath is never updated. */}}
  {{- if not .Values.configFile }}
  - {name: config, mountPath: /etc/leasehold, readOnly: true}
  {{- end }}
  {{- if .Values.inject.enabled }}
  - {name: leasehold-binary, mountPath: /opt/leasehold, readOnly: true}
  {{- end }}
  - {name: tmp, mountPath: /tmp}
  {{- if include "leasehold.secretSources" . }}
  - {name: secrets, mountPath: /etc/leasehold-secrets, readOnly: true}
  {{- end }}
  {{- if .Values.handlerFiles }}
  - {name: handlers, mountPath: /handlers, readOnly: true}
  {{- end }}
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
env:
  - {name: LEASEHOLD_CONFIG, value: {{ include "leasehold.ownFile" . | default "/etc/leasehold/leasehold.yaml" | quote }}}
  {{- if include "leasehold.ownFile" . }}
  {{- include "leasehold.overridesAsEnv" . | trim | nindent 2 }}
  {{- end }}
  {{- $urls := dict "LEASEHOLD__AMQP__URL" .Values.secrets.amqpUrl "LEASEHOLD__REDIS__URL" .Values.secrets.redisUrl }}
  {{- range $name, $parts := .Values.secrets.databases }}
    {{- with $parts.url }}
      {{- $_ := set $urls (printf "LEASEHOLD__DATABASES__%s__URL" (upper $name)) (dict "name" .name "key" (.key | default "url")) }}
    {{- end }}
  {{- end }}
  {{- range $variable, $from := $urls }}
  {{- if $from.name }}
  - name: {{ $variable }}
    valueFrom:
      secretKeyRef: {{- toYaml $from | nindent 8 }}
  {{- end }}
  {{- end }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* For a command that ends within seconds. */}}
{{- define "leasehold.commandResources" -}}
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {cpu: 500m, memory: 128Mi}
{{- end }}
