# Passes if the image accepts the config, and reaches the servers with the workers' credentials.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "leasehold.fullname" . }}-test
  {{- include "leasehold.metadata" . | nindent 2 }}
    app.kubernetes.io/component: test
    {{- with .Values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 120
  {{- include "leasehold.podSpec" . | nindent 2 }}
  {{- with include "leasehold.installer" . }}
  initContainers: {{- . | nindent 4 }}
  {{- end }}
  containers:
    - name: status
      args: [status]
      {{- include "leasehold.commandResources" . | nindent 6 }}
      {{- include "leasehold.container" . | nindent 6 }}
