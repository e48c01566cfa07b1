{{- if .Values.keda.enabled }}
{{- $name := include "leasehold.fullname" . }}
{{- $queues := .Values.keda.queues | default list }}
{{- range include "leasehold.jobs" .Values.config | fromJson }}{{ $queues = append $queues .queue }}{{ end }}
{{- $debounced := list }}
{{- range include "leasehold.jobs" .Values.config | fromJson }}{{ if .debounce }}{{ $debounced = append $debounced .queue }}{{ end }}{{ end }}
{{- if not $queues }}{{ fail "keda: there is no queue to watch; list those of your config file in keda.queues" }}{{ end }}
{{- $queues = uniq $queues }}
{{- $targets := .Values.keda.queueTargets | default dict }}
{{- range $queue, $_ := $targets }}
  {{- if not (has $queue $queues) }}
    {{- fail (printf "keda.queueTargets: there is no queue %q; the jobs and keda.queues name %s" $queue (join ", " $queues)) }}
  {{- end }}
{{- end }}
{{- $prometheus := .Values.keda.prometheus | default dict }}
{{- if and (not $prometheus.address) (or $prometheus.slotsPerReplica $prometheus.authenticationRef $prometheus.metadata) }}
  {{- fail "keda.prometheus.address: give the URL of Prometheus, or remove the other values of keda.prometheus" }}
{{- end }}
{{- $outboxes := include "leasehold.outboxUrls" . | fromJson }}
{{- range $database, $url := $outboxes }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ include "leasehold.outboxAuthentication" (list $name $database) }}
  {{- include "leasehold.metadata" $ | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: connection
      name: {{ quote $url.name }}
      key: {{ quote $url.key }}
---
{{- end }}
{{- with .Values.keda }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ $name }}
  {{- include "leasehold.metadata" $ | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: host
      name: {{ required "keda.managementUrl.name: name a Secret that holds the URL of RabbitMQ's management API" .managementUrl.name | quote }}
      key: {{ quote .managementUrl.key }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  {{- include "leasehold.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: {{ .pollingInterval }}
  cooldownPeriod: {{ .cooldownPeriod }}
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    {{- range $queues }}
    - type: rabbitmq
      metadata:
        # Over AMQP, KEDA sees ready messages only, and would scale busy workers away.
        protocol: http
        excludeUnacknowledged: "false"
        mode: QueueLength
        {{- /* KEDA fails if a pattern matches more than 100 queues. These match at most 69. */}}
        useRegex: "true"
        operation: sum
        {{- $overflow := `(\.delay\.overflow\.[0-9]+)?` }}
        {{- /* A queue with a debounced job has a sequencer too, and so may one of the user's own file. */}}
        {{- if or (include "leasehold.ownFile" $) (has . $debounced) (dig "queues" . "ordered" false $.Values.config) }}
        # This includes the jobs that are set aside or have passed the sequencer, but not those that are parked behind a halt.
        queueName: {{ printf `^%s(\.waiting|(\.ordered)?%s)$` (regexQuoteMeta .) $overflow | quote }}
        {{- else }}
        # This includes the jobs that are set aside.
        queueName: {{ printf `^%s%s$` (regexQuoteMeta .) $overflow | quote }}
        {{- end }}
        {{- if $prometheus.address }}
        # No backlog reaches this target, so the trigger wakes one pod and asks for no more.
        value: "1000000000000"
        {{- else }}
        value: {{ get $targets . | default (include "leasehold.jobsPerReplica" (dict "root" $ "queue" .)) | int | quote }}
        {{- end }}
      authenticationRef:
        name: {{ $name }}
    {{- end }}
    {{- range $database, $_ := $outboxes }}
    - type: postgresql
      metadata:
        # The query gives 0 or 1, so the trigger wakes one pod and asks for no more.
        query: SELECT leasehold.outbox_has_rows()
        targetQueryValue: "1"
      authenticationRef:
        name: {{ include "leasehold.outboxAuthentication" (list $name $database) }}
    {{- end }}
    {{- if $prometheus.address }}
    {{- /* The autoscaler follows the trigger that asks for the most pods, so queues that share the pool share a trigger. */}}
    {{- $sharing := list }}
    {{- range $queues }}{{ if not (hasKey $targets .) }}{{ $sharing = append $sharing . }}{{ end }}{{ end }}
    {{- with $sharing }}
    {{- include "leasehold.slotsTrigger" (dict "root" $ "queues" . "target" (include "leasehold.slotsPerReplica" $)) | nindent 4 }}
    {{- end }}
    {{- /* A queue whose jobs cannot fill a default pool that another job has enlarged also asks for pods by itself. */}}
    {{- if not (or $prometheus.slotsPerReplica ($.Values.config.pool).concurrency) }}
    {{- range $queue := $sharing }}
    {{- $slots := include "leasehold.defaultPoolOfQueue" (dict "root" $ "queue" $queue) | int }}
    {{- if lt $slots (include "leasehold.slotsPerReplica" $ | int) }}
    {{- include "leasehold.slotsTrigger" (dict "root" $ "queues" (list $queue) "target" $slots) | nindent 4 }}
    {{- end }}
    {{- end }}
    {{- end }}
    {{- range $queue, $target := $targets }}
    {{- include "leasehold.slotsTrigger" (dict "root" $ "queues" (list $queue) "target" $target) | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
