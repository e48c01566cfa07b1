{{/* The secrets of the config's `databases`. Templates that give a structure give it as JSON. */}}

{{/* Of a list of a database's name and a part, such as `password`: the name of that part's file. */}}
{{- define "leasehold.databaseFile" -}}
database-{{ regexReplaceAll "[^-._a-zA-Z0-9]" (first .) "_" }}-{{ last . }}
{{- end }}

{{/* By file: the keys of existing Secrets that `secrets.databases` names, but for the URLs. */}}
{{- define "leasehold.databaseSecrets" -}}
{{- $files := dict }}
{{- $usualKeys := dict "password" "password" "ca" "ca.crt" "cert" "tls.crt" "key" "tls.key" }}
{{- range $name, $parts := .Values.secrets.databases }}
  {{- range $part, $from := omit $parts "url" }}
    {{- $file := include "leasehold.databaseFile" (list $name $part) }}
    {{- $_ := set $files $file (dict "name" $from.name "key" ($from.key | default (get $usualKeys $part))) }}
  {{- end }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/*
Of a dict of `config`, `inline` and `secrets`: moves each database's password from `config` to
`inline`, and points `config` at the files of its secrets. It gives nothing.
*/}}
{{- define "leasehold.resolveDatabases" -}}
{{- range $name, $parts := .secrets }}
  {{- if not (or $parts.url (get ($.config.databases | default dict) $name)) }}
    {{- fail (printf "secrets.databases.%s: config.databases has no such database, and this gives no `url`" $name) }}
  {{- end }}
  {{- $_ := merge $.config (dict "databases" (dict $name dict)) }}
{{- end }}
{{- range $name, $section := .config.databases }}
  {{- $parts := get ($.secrets | default dict) $name | default dict }}
  {{- $file := include "leasehold.databaseFile" (list $name "") }}
  {{- /* A password that came with a replaced URL must not override the one in the Secret's URL. */}}
  {{- $isReplaced := or $section.password_file $parts.password (and $parts.url (not $section.password)) }}
  {{- $secret := include "leasehold.takeSecret" $section }}
  {{- $isInline := and $secret (not $isReplaced) }}
  {{- if $isInline }}{{ $_ := set $.inline (print $file "password") $secret }}{{ end }}
  {{- if or $isInline $parts.password }}
    {{- $_ := set $section "password_file" (print "/etc/leasehold-secrets/" $file "password") }}
  {{- end }}
  {{- range $part, $_ := pick $parts "ca" "cert" "key" }}
    {{- $tls := dict (print $part "_file") (print "/etc/leasehold-secrets/" $file $part) }}
    {{- $_ = mergeOverwrite $section (dict "tls" $tls) }}
  {{- end }}
{{- end }}
{{- end }}
