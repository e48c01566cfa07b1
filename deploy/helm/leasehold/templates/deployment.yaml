{{- if and .Values.autoscaling.enabled .Values.keda.enabled }}
{{- fail "autoscaling and keda would fight over the replica count; enable one of them" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "leasehold.fullname" . }}
  {{- include "leasehold.metadata" . | nindent 2 }}
spec:
  {{- if not (or .Values.autoscaling.enabled .Values.keda.enabled) }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "leasehold.workerLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "leasehold.workerLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        checksum/config: {{ include "leasehold.restartChecksum" . | quote }}
        kubectl.kubernetes.io/default-container: leasehold
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ include "leasehold.gracePeriod" . }}
      {{- include "leasehold.podSpec" . | nindent 6 }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "leasehold.workerLabels" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      {{- if .Values.inject.enabled }}
      # The image may have no init. The pod's own then reaps the processes that handlers orphan.
      shareProcessNamespace: true
      {{- end }}
      {{- if or .Values.inject.enabled .Values.initContainers .Values.sidecar.enabled }}
      initContainers:
        {{- with include "leasehold.installer" . }}
        {{- . | nindent 8 }}
        {{- end }}
        {{- with .Values.initContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if .Values.sidecar.enabled }}
        {{- include "leasehold.sidecar" . | nindent 8 }}
        {{- end }}
      {{- end }}
      containers:
        - name: leasehold
          args: [run]
          {{- include "leasehold.container" . | nindent 10 }}
            {{- if .Values.tracing.endpoint }}
            {{- include "leasehold.secretVariable" (list . "OTEL_EXPORTER_OTLP_ENDPOINT") | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ include "leasehold.adminPort" . }}}
          {{- range $probe, $path := dict "startupProbe" "/livez" "livenessProbe" "/livez" "readinessProbe" "/readyz" }}
          {{ $probe }}:
            httpGet: {path: {{ $path }}, port: metrics}
            {{- with get $.Values $probe }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
