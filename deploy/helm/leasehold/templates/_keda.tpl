{{/* KEDA's triggers on the gauge `leasehold_usable_slots`. */}}

{{/* The target of the queues that have none of their own. The daemon's default pool has 64 slots. */}}
{{- define "leasehold.slotsPerReplica" -}}
{{- $slots := .Values.keda.prometheus.slotsPerReplica | default (.Values.config.pool).concurrency }}
{{- if and (not $slots) (include "leasehold.ownFile" .) }}
  {{- fail "keda.prometheus.slotsPerReplica: the chart cannot read your file; set this to its pool.concurrency" }}
{{- end }}
{{- $slots | default 64 | int }}
{{- end }}

{{/* An entry of `triggers` that asks for a pod for every `target` slots that `queues` could use together. */}}
{{- define "leasehold.slotsTrigger" -}}
{{- $keda := .root.Values.keda }}
{{- $patterns := list }}
{{- range .queues }}{{ $patterns = append $patterns (regexQuoteMeta .) }}{{ end }}
{{- $series := printf "%s,queue=~%q" (include "leasehold.ownSeries" .root) (join "|" $patterns) }}
{{- /* Each pod reports the jobs that it holds, but all of them estimate the same ready messages. */}}
{{- $held := printf `sum by (queue, jobs) (leasehold_usable_slots{%s,jobs="held"})` $series }}
{{- $ready := printf `max by (queue, jobs) (leasehold_usable_slots{%s,jobs="ready"})` $series }}
{{- /* With `+` in place of `or`, one missing part would leave no result. */}}
{{- $query := printf "sum(%s or %s)" $held $ready }}
{{- $metadata := dict "serverAddress" $keda.prometheus.address "query" $query "threshold" (int .target | toString) }}
{{- /* No result is normal for a fleet at zero. For any other it is an error, which keeps the autoscaler from removing pods. */}}
{{- $_ := set $metadata "ignoreNullValues" (not $keda.minReplicas | toString) }}
{{- $trigger := dict "type" "prometheus" "metadata" (mergeOverwrite $metadata ($keda.prometheus.metadata | default dict)) }}
{{- with $keda.prometheus.authenticationRef }}{{ $_ = set $trigger "authenticationRef" . }}{{ end }}
{{- list $trigger | toYaml }}
{{- end }}
