{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headgate.monitoringMetadata" (list . "dashboard" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  headgate.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
