{{/* For a config file that is the user's own, and that the chart cannot read. */}}

{{/* Its path in the container; empty if the chart writes the file. */}}
{{- define "leasehold.ownFile" -}}
{{- with .Values.existingConfigMap }}
  {{- if and .name $.Values.configFile }}{{ fail "give existingConfigMap or configFile, not both" }}{{ end }}
  {{- if .name }}/etc/leasehold/{{ .key }}{{ else }}{{ $.Values.configFile }}{{ end }}
{{- end }}
{{- end }}

{{/* Refuses values with which the pods would have nothing to run, or would be killed in their drain. */}}
{{- define "leasehold.checkSource" -}}
{{- $config := .Values.config }}
{{- if include "leasehold.ownFile" . }}
  {{- range $key := list "jobs" "queues" "handlers" "defaults" }}
    {{- if get $config $key }}
      {{- fail (printf "config.%s: with existingConfigMap or configFile, write these in your own file" $key) }}
    {{- end }}
  {{- end }}
  {{- if not ($config.shutdown).drain }}
    {{- fail "config.shutdown.drain: the chart cannot read your file's timeouts; set this to the longest of the jobs that save no checkpoints, as in \"5m\"" }}
  {{- end }}
{{- else if not (or $config.jobs .Values.envFrom (regexMatch `"LEASEHOLD_(CONFIG"|_JOBS__)` (toJson .Values.env))) }}
  {{- fail "there is no job to run: add one under config.jobs, or name a config file in existingConfigMap or, if it is in your image, in configFile" }}
{{- end }}
{{- end }}

{{/* The variables that lay `config` over the file, as a JSON object. */}}
{{- define "leasehold.overrides" -}}
{{- $config := include "leasehold.config" . | fromJson }}
{{- $_ := merge $config (dict "admin" (dict "listen" (printf "0.0.0.0:%s" (include "leasehold.adminPort" .)))) }}
{{- range $server := list "amqp" "redis" }}
  {{- if (get $.Values.secrets (print $server "Url")).name }}{{ $_ = unset (get $config $server | default dict) "url" }}{{ end }}
{{- end }}
{{- range $name, $parts := .Values.secrets.databases }}
  {{- if $parts.url }}{{ $_ = unset (get $config.databases $name) "url" }}{{ end }}
{{- end }}
{{- $variables := dict }}
{{- include "leasehold.addVariables" (dict "to" $variables "path" (list) "value" $config) }}
{{- toJson $variables }}
{{- end }}

{{- define "leasehold.addVariables" -}}
{{- if kindIs "map" .value }}
  {{- range $name, $value := .value }}
    {{- include "leasehold.addVariables" (dict "to" $.to "path" (append $.path $name) "value" $value) }}
  {{- end }}
{{- else if kindIs "slice" .value }}
  {{- fail (printf "config.%s: a variable cannot hold a list; write it in your own file" (join "." .path)) }}
{{- else if not (kindIs "invalid" .value) }}
  {{- $text := kindIs "string" .value | ternary .value (toJson .value) }}
  {{- $_ := set .to (print "LEASEHOLD__" (join "__" .path | upper)) $text }}
{{- end }}
{{- end }}

{{/* Those variables as entries of `env`. Each URL comes from a Secret, as it may have a login. */}}
{{- define "leasehold.overridesAsEnv" -}}
{{- $secret := include "leasehold.configData" . | fromJson }}
{{- range $name, $text := include "leasehold.overrides" . | fromJson }}
{{- if hasKey $secret $name }}
{{ include "leasehold.secretVariable" (list $ $name) }}
{{- else }}
{{- /* Kubernetes expands $(NAME) in a value, and reads $$ as $. */}}
- {name: {{ toJson $name }}, value: {{ replace "$" "$$" $text | toJson }}}
{{- end }}
{{- end }}
{{- end }}
