{{- range $name, $schedule := .Values.schedules }}
{{- if not (or (include "leasehold.ownFile" $) (hasKey ($.Values.config.jobs | default dict) .job)) }}
  {{- fail (printf "schedules.%s.job: config.jobs has no job %q" $name .job) }}
{{- end }}
{{- $job := get (include "leasehold.jobs" $.Values.config | fromJson) .job | default dict }}
{{- /* A change of the clocks can put two daily runs 23 hours apart. */}}
{{- $isAtMostDaily := regexMatch `^\s*(\d+\s+\d+\s|@(daily|midnight|weekly|monthly|yearly|annually))` .schedule }}
{{- $remember := include "leasehold.seconds" ($job.remember | default "1h") | int64 }}
{{- $mayRemember := gt $remember (ternary 79200 0 $isAtMostDaily | int64) }}
{{- if and $job.id $mayRemember (not (contains "message_id" $job.id)) }}
  {{- fail (printf "schedules.%s: each run would have the same id, and could be dropped as a duplicate; begin config.jobs.%s.id with ${properties.message_id}, or use config.schedules" $name .job) }}
{{- end }}
{{- $cronJob := printf "%s-%s" (include "leasehold.fullname" $) $name }}
{{- /* Kubernetes allows 52 characters; the digest keeps shortened names apart. */}}
{{- if gt (len $cronJob) 52 }}
  {{- $cronJob = printf "%s-%s" (trunc 43 $cronJob | trimSuffix "-") (sha256sum $cronJob | trunc 8) }}
{{- end }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $cronJob }}
  {{- include "leasehold.metadata" $ | nindent 2 }}
spec:
  {{- pick $schedule "schedule" "timeZone" "suspend" "startingDeadlineSeconds" | toYaml | nindent 2 }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        metadata:
          labels:
            {{- include "leasehold.releaseLabels" $ | nindent 12 }}
            app.kubernetes.io/component: schedule
            {{- with $.Values.podLabels }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        spec:
          restartPolicy: OnFailure
          {{- include "leasehold.podSpec" $ | nindent 10 }}
          {{- with include "leasehold.installer" $ }}
          initContainers: {{- . | nindent 12 }}
          {{- end }}
          containers:
            - name: enqueue
              args:
                - enqueue
                # The Job's name holds the scheduled time, so a second try sends the same id.
                - --id=$(SCHEDULED_RUN)
                - --
                - {{ quote .job }}
                {{- /* Kubernetes expands $(NAME) in arguments, and reads $$ as $. */}}
                - {{ include "leasehold.payload" (dict "name" $name "schedule" $schedule) | replace "$" "$$" | toJson }}
              {{- include "leasehold.commandResources" $ | nindent 14 }}
              {{- include "leasehold.container" $ | nindent 14 }}
                - name: SCHEDULED_RUN
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
{{- end }}
