apiVersion: v1
kind: Service
metadata:
  name: {{ include "leasehold.fullname" . }}
  {{- include "leasehold.metadata" . | nindent 2 }}
spec:
  # Only for finding pods to scrape, those that are draining or cut off included.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "leasehold.workerLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "leasehold.adminPort" . }}, targetPort: metrics}
