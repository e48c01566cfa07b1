{{/* KEDA's targets, and its triggers on the gauge `leasehold_usable_slots` and on the outboxes of the databases. */}}

{{/*
Of a config: the daemon's default for `pool.concurrency`. It is 64, or the most that one job asks for if that
is more, up to the largest pool that the daemon allows.
*/}}
{{- define "leasehold.defaultPool" -}}
{{- $pool := 64 }}
{{- range $job := include "leasehold.jobs" . | fromJson }}
  {{- $handler := $job.handler }}
  {{- if kindIs "string" $handler }}{{ $handler = get ($.handlers | default dict) $handler }}{{ end }}
  {{- $handler = $handler | default dict }}
  {{- $slots := $job.concurrency | default 0 }}
  {{- if eq (toString $handler.kind) "process" }}
    {{- $capacity := mul ($handler.processes | default 1) ($handler.in_flight | default 1) }}
    {{- $slots = min $capacity ($slots | default $capacity) }}
  {{- end }}
  {{- $pool = max $pool $slots }}
{{- end }}
{{- min $pool 30000 }}
{{- end }}

{{/* The default pool that the jobs of a `queue` would get alone. The daemon runs no more of them when another job enlarges the pool. */}}
{{- define "leasehold.defaultPoolOfQueue" -}}
{{- $config := .root.Values.config }}
{{- $jobs := dict }}
{{- range $name, $job := include "leasehold.jobs" $config | fromJson }}
  {{- if eq (toString $job.queue) (toString $.queue) }}{{ $_ := set $jobs $name $job }}{{ end }}
{{- end }}
{{- include "leasehold.defaultPool" (dict "jobs" $jobs "handlers" $config.handlers) }}
{{- end }}

{{/* The target, in jobs, of a `queue` that has none of its own. If the user has sized the pool, the default is 64. */}}
{{- define "leasehold.jobsPerReplica" -}}
{{- $default := empty (.root.Values.config.pool).concurrency | ternary (include "leasehold.defaultPoolOfQueue" .) 64 }}
{{- .root.Values.keda.jobsPerReplica | default $default | int }}
{{- end }}

{{/* The target, in slots, of the queues that have none of their own. */}}
{{- define "leasehold.slotsPerReplica" -}}
{{- $slots := .Values.keda.prometheus.slotsPerReplica | default (.Values.config.pool).concurrency }}
{{- if and (not $slots) (include "leasehold.ownFile" .) }}
  {{- fail "keda.prometheus.slotsPerReplica: the chart cannot read your file; set this to its pool.concurrency" }}
{{- end }}
{{- $slots | default (include "leasehold.defaultPool" .Values.config) | int }}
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

{{/*
As JSON, by database: the Secret and the key of the URL with which KEDA reads its outbox. A fleet that never sleeps
needs none, as each replica relays the outboxes.
*/}}
{{- define "leasehold.outboxUrls" -}}
{{- $urls := dict }}
{{- if not .Values.keda.minReplicas }}
  {{- $given := .Values.keda.outboxes | default dict }}
  {{- $secrets := .Values.secrets.databases | default dict }}
  {{- $sections := .Values.config.databases | default dict }}
  {{- range $name := concat (keys $sections) (keys $secrets) (keys $given) | uniq }}
    {{- $parts := get $secrets $name | default dict }}
    {{- /* KEDA takes one text, so the replicas' own URL serves only if the whole login is in it. */}}
    {{- $hasMore := or (omit $parts "url") (omit (get $sections $name | default dict) "url") }}
    {{- $from := ternary (get $given $name) (ternary nil $parts.url (not (empty $hasMore))) (hasKey $given $name) }}
    {{- if $from }}
      {{- $_ := set $urls $name (dict "name" $from.name "key" ($from.key | default "url")) }}
    {{- else if not (hasKey $given $name) }}
      {{- fail (printf "keda.outboxes.%s: with minReplicas 0, a message in that database's outbox must wake a pod; name a Secret with a URL for KEDA, as in {name: shop-db}, or write false if nothing calls leasehold.enqueue or leasehold.publish there" $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $urls }}
{{- end }}

{{/* Of a list of the chart's full name and a database's name: the name of that database's TriggerAuthentication. */}}
{{- define "leasehold.outboxAuthentication" -}}
{{ first . }}-outbox-{{ last . | sha256sum | trunc 8 }}
{{- end }}
