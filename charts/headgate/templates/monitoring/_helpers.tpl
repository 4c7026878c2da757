{{/* Takes (list $ NAME LABELS). The user's labels win over the chart's. */}}
{{- define "headgate.monitoringMetadata" -}}
{{- $root := first . -}}
name: {{ include "headgate.fullname" $root }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{ merge (dict) (last . | default dict) (include "headgate.labels" $root | fromYaml) | toJson }}
{{- end -}}
