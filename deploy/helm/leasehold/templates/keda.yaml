{{- if .Values.keda.enabled }}
{{- $name := include "leasehold.fullname" . }}
{{- $queues := .Values.keda.queues | default list }}
{{- range include "leasehold.jobs" .Values.config | fromJson }}{{ $queues = append $queues .queue }}{{ end }}
{{- $debounced := list }}
{{- range include "leasehold.jobs" .Values.config | fromJson }}{{ if .debounce }}{{ $debounced = append $debounced .queue }}{{ end }}{{ end }}
{{- if not $queues }}{{ fail "keda: there is no queue to watch; list those of your config file in keda.queues" }}{{ end }}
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
    {{- range uniq $queues }}
    - type: rabbitmq
      metadata:
        # Over AMQP, KEDA sees ready messages only, and would scale busy workers away.
        protocol: http
        excludeUnacknowledged: "false"
        mode: QueueLength
        {{- /* A queue with a debounced job has a sequencer too, and so may one of the user's own file. */}}
        {{- if or (include "leasehold.ownFile" $) (has . $debounced) (dig "queues" . "ordered" false $.Values.config) }}
        # With the jobs that have passed the sequencer, but not those that are parked behind a halt.
        useRegex: "true"
        operation: sum
        queueName: {{ printf `^%s(\.ordered|\.waiting)?$` (regexQuoteMeta .) | quote }}
        {{- else }}
        queueName: {{ quote . }}
        {{- end }}
        value: {{ int $.Values.keda.jobsPerReplica | quote }}
      authenticationRef:
        name: {{ $name }}
    {{- end }}
{{- end }}
{{- end }}
