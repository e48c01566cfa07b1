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

{{/* Of a config: the keys of handlers' variables and headers that are numbers, as a JSON list. */}}
{{- define "leasehold.unquotedNumbers" -}}
{{- $keys := list }}
{{- range $path, $handler := include "leasehold.handlers" . | fromJson }}
  {{- range $table, $entries := pick $handler "env" "headers" }}
    {{- range $name, $value := $entries }}
      {{- $key := printf "config.%s.%s.%s" $path $table $name }}
      {{- if include "leasehold.mayBeRounded" $value }}
        {{- fail (printf "%s: Helm rounds numbers from 2^53 on; put it in quotes" $key) }}
      {{- end }}
      {{- if kindIs "float64" $value }}{{ $keys = append $keys $key }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $keys }}
{{- end }}
