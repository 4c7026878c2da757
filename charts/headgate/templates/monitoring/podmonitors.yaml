{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "headgate.monitoringMetadata" (list . "sidecar" .Values.monitoring.labels) | nindent 2 }}
spec:
  # A pod may opt in through its namespace, so only the port's name tells that it has a sidecar.
  namespaceSelector: {any: true}
  selector: {}
  podMetricsEndpoints:
    - port: headgate-admin
      interval: {{ .Values.monitoring.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: headgate-sidecar}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "headgate.monitoringMetadata" (list . "operator" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "headgate.selector" (list . "operator") | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.monitoring.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: headgate-operator}
{{- end }}
