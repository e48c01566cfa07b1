{{/* How long a pod that is told to stop may go on with its jobs. */}}

{{/* Refuses a name in `checkpointedJobs` that would have no effect, or whose job would start from zero after each drain. */}}
{{- define "leasehold.checkCheckpointedJobs" -}}
{{- $jobs := include "leasehold.jobs" .Values.config | fromJson }}
{{- range $name := .Values.checkpointedJobs }}
  {{- if include "leasehold.ownFile" $ }}
    {{- fail "checkpointedJobs: the chart cannot read your file's jobs; remove this value, and set config.shutdown.drain to the longest timeout of the jobs that save no checkpoints" }}
  {{- end }}
  {{- if not (hasKey $jobs $name) }}
    {{- fail (printf "checkpointedJobs: config.jobs has no job %q; it has %s" $name (keys $jobs | sortAlpha | join ", " | default "none")) }}
  {{- end }}
  {{- with include "leasehold.checkpointObstacle" (get $jobs $name) }}
    {{- fail (printf "checkpointedJobs: the job %q cannot save a checkpoint, as it has %s; change that, or take it off this list" $name .) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Of a job: what in its config keeps it from saving a checkpoint; empty if nothing does. */}}
{{- define "leasehold.checkpointObstacle" -}}
{{- if kindIs "map" .batch }}`batch`
{{- else if eq (toString .commit) "grouped" }}`commit: grouped`
{{- else if eq (toString .locking) "optimistic" }}`locking: optimistic`
{{- else if not (or .id .write .read) }}neither an `id` nor keys
{{- end }}
{{- end }}

{{/*
As JSON: the drain that the jobs need, in `seconds`, and the `jobs` that need all of it. The daemon's
defaults are 5 minutes for a timeout and 25 s for the drain.
*/}}
{{- define "leasehold.neededDrain" -}}
{{- $defaultDrain := 25 }}
{{- $longest := 0 }}
{{- $names := list }}
{{- range $name, $job := include "leasehold.jobs" .Values.config | fromJson }}
  {{- $seconds := include "leasehold.seconds" ($job.timeout | default "5m") | int64 }}
  {{- /* A job with checkpoints needs time to save one, however short the other jobs are. */}}
  {{- if has $name $.Values.checkpointedJobs }}{{ $seconds = $defaultDrain }}{{ end }}
  {{- if gt $seconds $longest }}{{ $longest = $seconds }}{{ $names = list }}{{ end }}
  {{- if eq $seconds $longest }}{{ $names = append $names $name }}{{ end }}
{{- end }}
{{- dict "seconds" ($longest | default $defaultDrain) "jobs" $names | toJson }}
{{- end }}

{{/* The daemon exits within 5 s of the drain's end; a sidecar has the other five. */}}
{{- define "leasehold.gracePeriod" -}}
{{ include "leasehold.seconds" (include "leasehold.config" . | fromJson).shutdown.drain | add 10 }}
{{- end }}

{{/* For the notes: how to shorten a long drain; empty if there is nothing to say. */}}
{{- define "leasehold.drainAdvice" -}}
{{- $needed := include "leasehold.neededDrain" . | fromJson }}
{{- if (.Values.config.shutdown).drain }}
  {{- if .Values.checkpointedJobs -}}
config.shutdown.drain sets that time, so checkpointedJobs has no effect. Remove the drain, and it becomes {{ int64 $needed.seconds }}s.
  {{- end }}
{{- else if gt (int64 $needed.seconds) 300 -}}
That is the timeout of {{ join ", " $needed.jobs }}, and a rollout or an eviction can wait so long for each pod.
If a job saves checkpoints, name it in checkpointedJobs to leave its timeout out.
{{- end }}
{{- end }}
