{{/* Helm reads each number of a values file as a float, before any template sees its digits. */}}

{{/* Not empty if a value, at any depth, has a number so large that it may have been rounded. */}}
{{- define "leasehold.mayBeRounded" -}}
{{- if or (kindIs "map" .) (kindIs "slice" .) }}
  {{- range . }}{{ include "leasehold.mayBeRounded" . }}{{ end }}
{{- else if kindIs "float64" . }}
  {{- if or (ge . 9007199254740992.0) (le . -9007199254740992.0) }}true{{ end }}
{{- end }}
{{- end }}

{{/* The JSON text of the payload of `schedule`, which is called `name`. */}}
{{- define "leasehold.payload" -}}
{{- $key := printf "schedules.%s" .name }}
{{- with .schedule }}
  {{- if and (hasKey . "payload") (hasKey . "payloadJson") }}
    {{- fail (printf "%s: give payload or payloadJson, not both" $key) }}
  {{- else if hasKey . "payloadJson" }}
    {{- if (fromJson (printf `{"payload": %s}` .payloadJson)).Error }}
      {{- fail (printf "%s.payloadJson is not JSON" $key) }}
    {{- end }}
    {{- trim .payloadJson }}
  {{- else if include "leasehold.mayBeRounded" .payload }}
    {{- fail (printf "%s.payload: Helm rounds numbers from 2^53 on; give the payload as JSON text, in payloadJson" $key) }}
  {{- else }}
    {{- hasKey . "payload" | ternary .payload dict | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Of a config: refuses a number as a handler's variable or header, whose spelling Helm has lost. */}}
{{- define "leasehold.checkNumbers" -}}
{{- range $path, $handler := include "leasehold.handlers" . | fromJson }}
  {{- range $table, $entries := pick $handler "env" "headers" }}
    {{- range $name, $value := $entries }}
      {{- if kindIs "float64" $value }}
        {{- fail (printf "config.%s.%s.%s: Helm reads 3.10 as 3.1, and 007 as 7; put it in quotes" $path $table $name) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
