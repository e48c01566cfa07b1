{{- define "leasehold.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Short enough to take a suffix such as "-dashboard" within 63 characters. */}}
{{- define "leasehold.fullname" -}}
{{- $name := include "leasehold.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 53 | trimSuffix "-" }}
{{- end }}

{{/* On every pod of the release: workers, schedules and the test. */}}
{{- define "leasehold.releaseLabels" -}}
app.kubernetes.io/name: {{ include "leasehold.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "leasehold.workerLabels" -}}
{{ include "leasehold.releaseLabels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "leasehold.labels" -}}
{{ include "leasehold.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Ends with the labels, so that a resource can add its own. */}}
{{- define "leasehold.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "leasehold.labels" . | nindent 2 }}
{{- end }}

{{- define "leasehold.serviceAccountName" -}}
{{- with .Values.serviceAccount }}
{{- .name | default (.create | ternary (include "leasehold.fullname" $) "default") }}
{{- end }}
{{- end }}

{{- define "leasehold.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}
{{- end }}

{{/* The PromQL matchers of this release's series. The ServiceMonitor gives them the Service's name as `job`. */}}
{{- define "leasehold.ownSeries" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "leasehold.fullname" . }}"
{{- end }}
