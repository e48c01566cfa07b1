{{/* From the values to the daemon's config. Templates that give a structure give it as JSON. */}}

{{/* The config key that names the file of each entry of `secrets`. */}}
{{- define "leasehold.secretFileKeys" -}}
amqpPassword: amqp.password_file
amqpCa: amqp.tls.ca_file
amqpCert: amqp.tls.cert_file
amqpKey: amqp.tls.key_file
redisPassword: redis.password_file
redisCa: redis.tls.ca_file
redisCert: redis.tls.cert_file
redisKey: redis.tls.key_file
sentinelPassword: redis.sentinel.password_file
consoleToken: console.token_file
{{- end }}

{{/*
`config`, with the chart's defaults; and `inline`, the servers' passwords and the console's token,
by their names in `secrets`. Those become files, so that a new password needs no restart.
*/}}
{{- define "leasehold.resolved" -}}
{{- $config := deepCopy .Values.config }}
{{- /* A default must not move the locks and state that the user's own file has placed. */}}
{{- if not (include "leasehold.ownFile" .) }}
  {{- $_ := set $config "namespace" ($config.namespace | default (printf "%s.%s" .Release.Namespace .Release.Name)) }}
{{- end }}
{{- include "leasehold.checkCheckpointedJobs" . }}
{{- $drain := printf "%ds" (int64 (include "leasehold.neededDrain" . | fromJson).seconds) }}
{{- $_ := merge $config (dict "shutdown" (dict "drain" $drain)) }}
{{- if .Values.console.enabled }}
  {{- $_ = merge $config (dict "console" (dict "listen" (printf "127.0.0.1:%d" (int .Values.console.port)))) }}
{{- end }}

{{- $inline := dict }}
{{- $sections := dict "amqpPassword" $config.amqp "redisPassword" $config.redis "sentinelPassword" ($config.redis).sentinel "consoleToken" $config.console }}
{{- range $name, $section := $sections }}
  {{- if $section }}
    {{- $secret := include "leasehold.takeSecret" $section }}
    {{- $replaced := or $section.password_file $section.token_file (get $.Values.secrets $name).name }}
    {{- if and $secret (not $replaced) }}{{ $_ = set $inline $name $secret }}{{ end }}
  {{- end }}
{{- end }}
{{- /* A password that came with a replaced URL must not override the one in the Secret's URL. */}}
{{- range $server := list "amqp" "redis" }}
  {{- $given := get $.Values.config $server | default dict }}
  {{- if and (get $.Values.secrets (print $server "Url")).name (not $given.password) }}
    {{- $_ = unset $inline (print $server "Password") }}
  {{- end }}
{{- end }}

{{- range $name, $key := include "leasehold.secretFileKeys" . | fromYaml }}
  {{- if or (hasKey $inline $name) (get $.Values.secrets $name).name }}
    {{- $setting := print "/etc/leasehold-secrets/" $name }}
    {{- range splitList "." $key | reverse }}{{ $setting = dict . $setting }}{{ end }}
    {{- $_ = mergeOverwrite $config $setting }}
  {{- end }}
{{- end }}
{{- include "leasehold.resolveDatabases" (dict "config" $config "inline" $inline "secrets" .Values.secrets.databases) }}
{{- include "leasehold.checkNumbers" $config }}
{{- dict "config" $config "inline" $inline | toJson }}
{{- end }}

{{- define "leasehold.config" -}}
{{ (include "leasehold.resolved" . | fromJson).config | toJson }}
{{- end }}

{{/*
The keys of the Secret `<fullname>-config`. The config file is one of them, because no rule can tell
which of a handler's arguments, variables, headers and URLs hold a secret. The others are variables.
*/}}
{{- define "leasehold.configData" -}}
{{- $data := dict }}
{{- if include "leasehold.ownFile" . }}
  {{- range $name, $text := include "leasehold.overrides" . | fromJson }}
    {{- if hasSuffix "URL" $name }}{{ $_ := set $data $name $text }}{{ end }}
  {{- end }}
{{- else }}
  {{- $_ := set $data "leasehold.yaml" (printf "%s\n" (include "leasehold.config" . | fromJson | toYaml)) }}
{{- end }}
{{- with .Values.tracing.endpoint }}{{ $_ := set $data "OTEL_EXPORTER_OTLP_ENDPOINT" . }}{{ end }}
{{- toJson $data }}
{{- end }}

{{/* Of a list of the chart's root and a key of that Secret: the entry of `env` with that name. */}}
{{- define "leasehold.secretVariable" -}}
{{- $from := dict "name" (printf "%s-config" (include "leasehold.fullname" (first .))) "key" (last .) -}}
- {{ dict "name" (last .) "valueFrom" (dict "secretKeyRef" $from) | toJson }}
{{- end }}

{{/* Removes a section's password or token, and the passwords of its URLs, and gives the one that counts. */}}
{{- define "leasehold.takeSecret" -}}
{{- $withPassword := `^\s*(\w+://[^:/]*):(.*)@([^@]*)$` }}
{{- $urls := list }}
{{- $passwords := list }}
{{- range kindIs "slice" .url | ternary .url (list .url) | compact }}
  {{- if regexMatch $withPassword . }}
    {{- $passwords = append $passwords (regexReplaceAll $withPassword . "${2}" | include "leasehold.percentDecoded") }}
  {{- end }}
  {{- $urls = append $urls (regexReplaceAll $withPassword . "${1}@${3}" | replace "://@" "://") }}
{{- end }}
{{- if $urls }}{{ $_ := set . "url" (kindIs "slice" .url | ternary $urls (first $urls)) }}{{ end }}
{{- if gt (len (uniq $passwords)) 1 }}
  {{- fail "config: the URLs of one server have different passwords; give them one, in `password`" }}
{{- end }}
{{- $secret := .password | default .token | default (first $passwords) | default "" }}
{{- if not (kindIs "string" $secret) }}{{ fail "config: a password or token must be text; put it in quotes" }}{{ end }}
{{- $_ := unset . "password" }}
{{- $_ = unset . "token" }}
{{- $secret }}
{{- end }}

{{/* Helm decodes nothing but a URL's path, so all else that could end a path is encoded first. */}}
{{- define "leasehold.percentDecoded" -}}
{{- $path := regexReplaceAll "%25([0-9a-fA-F]{2})" (urlquery . | replace "+" "%20") "%${1}" }}
{{- (urlParse (print "x://x/" $path)).path | trimPrefix "/" }}
{{- end }}

{{/* Of a config: its jobs, each with the keys of `defaults` that it does not give itself. */}}
{{- define "leasehold.jobs" -}}
{{- $jobs := dict }}
{{- range $name, $own := .jobs }}
  {{- $job := $.defaults | default dict | deepCopy }}
  {{- range $key, $value := $own }}
    {{- if not (kindIs "invalid" $value) }}{{ $_ := set $job $key $value }}{{ end }}
  {{- end }}
  {{- $_ := set $jobs $name $job }}
{{- end }}
{{- toJson $jobs }}
{{- end }}

{{/* Of a config: its handlers, by their keys. A job that only names a shared one is left out. */}}
{{- define "leasehold.handlers" -}}
{{- $given := dict "defaults.handler" (.defaults).handler }}
{{- range $name, $job := .jobs }}{{ $_ := set $given (printf "jobs.%s.handler" $name) ($job).handler }}{{ end }}
{{- range $name, $handler := .handlers }}{{ $_ := set $given (printf "handlers.%s" $name) $handler }}{{ end }}
{{- $handlers := dict }}
{{- range $path, $handler := $given }}
  {{- if kindIs "map" $handler }}{{ $_ := set $handlers $path $handler }}{{ end }}
{{- end }}
{{- toJson $handlers }}
{{- end }}

{{/* A duration as the daemon reads it, such as "1h 30m", in whole seconds rounded up. */}}
{{- define "leasehold.seconds" -}}
{{- $units := dict
  "nanos|nsec|ns" 1e-9 "usec|us|µs" 1e-6 "millis|msec|ms" 1e-3 "seconds?|secs?|s" 1 "minutes?|mins?|m" 60
  "hours?|hrs?|h" 3600 "days?|d" 86400 "weeks?|wks?|w" 604800 "months?" 2630016 "years?|yrs?|y" 31557600 }}
{{- $text := toString . | lower | nospace }}
{{- $part := `([0-9]+(?:\.[0-9]+)?)([a-zµ]+)` }}
{{- $problem := printf "config: %q is not a duration; give it a unit, as in \"250ms\", \"30s\" or \"1h 30m\"" (toString .) }}
{{- if not (regexMatch (printf "^(0|(%s)+)$" $part) $text) }}{{ fail $problem }}{{ end }}
{{- $total := 0.0 }}
{{- range regexFindAll $part $text -1 }}
  {{- $unit := regexReplaceAll $part . "${2}" }}
  {{- $size := 0 }}
  {{- range $names, $seconds := $units }}
    {{- if regexMatch (printf "^(%s)$" $names) $unit }}{{ $size = $seconds }}{{ end }}
  {{- end }}
  {{- if not $size }}{{ fail $problem }}{{ end }}
  {{- $total = addf $total (mulf (regexReplaceAll $part . "${1}") $size) }}
{{- end }}
{{- ceil $total | int64 }}
{{- end }}

{{/* Not empty if the daemon connects to Redis. */}}
{{- define "leasehold.usesRedis" -}}
{{- $config := include "leasehold.config" . | fromJson }}
{{- $uses := or (hasKey $config "redis") .Values.secrets.redisUrl.name $config.schedules }}
{{- range $config.queues }}{{ $uses = or $uses (. | default dict).ordered }}{{ end }}
{{- range include "leasehold.jobs" $config | fromJson }}
  {{- $remember := .remember | default (empty .id | ternary "0s" "1h") | include "leasehold.seconds" }}
  {{- $uses = or $uses .write .read .limit .debounce (ne $remember "0") }}
{{- end }}
{{- if $uses }}true{{ end }}
{{- end }}

{{/*
Changes when a pod must restart to follow the values. It leaves out the keys that the daemon
reloads, and the passwords, which it reads for each connection.
*/}}
{{- define "leasehold.restartChecksum" -}}
{{- $resolved := include "leasehold.resolved" . | fromJson }}
{{- $fixed := $resolved.config }}
{{- $_ := set $fixed "jobs" (include "leasehold.jobs" $fixed | fromJson) }}
{{- $_ = unset $fixed "defaults" }}
{{- range .Files.Get "files/live-keys.json" | fromJsonArray }}
  {{- $path := splitList "." . }}
  {{- if eq (first $path) "jobs" }}
    {{- range $fixed.jobs }}{{ $_ = unset . (last $path) }}{{ end }}
  {{- else }}
    {{- $_ = set $fixed (first $path) (omit (get $fixed (first $path) | default dict) (last $path)) }}
  {{- end }}
{{- end }}
{{- list $fixed (include "leasehold.usesRedis" .) $resolved.inline.consoleToken .Values.handlerFiles .Values.tracing | toJson | sha256sum }}
{{- end }}

{{- define "leasehold.adminPort" -}}
{{- $listen := (.Values.config.admin).listen | default "0.0.0.0:9464" }}
{{- if not (regexMatch `^(0\.0\.0\.0|\[::\]):[1-9][0-9]*$` $listen) }}
  {{- fail "config.admin.listen: probes must reach it; write 0.0.0.0:PORT or [::]:PORT" }}
{{- end }}
{{- splitList ":" $listen | last }}
{{- end }}
