{{- if .Values.envoy.enabled -}}
{{- $name := printf "%s-rls" (include "headgate.fullname" .) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headgate.metadata" (list . $name) | nindent 2 }}
spec:
  {{- include "headgate.deployment" (list . "envoy") | nindent 2 }}
      {{- include "headgate.sidecarVolumes" . | nindent 6 }}
      containers:
        - {{ include "headgate.sidecar" . | indent 10 | trim }}
          ports:
            - {name: grpc, containerPort: 4743}
            - {name: headgate-admin, containerPort: 4741}
          readinessProbe:
            httpGet: {port: headgate-admin, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: headgate-admin, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Keeps answering until the Service has stopped sending new connections.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson .Values.envoy.resources }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "headgate.metadata" (list . $name) | nindent 2 }}
spec:
  selector:
    {{- include "headgate.selector" (list . "envoy") | nindent 4 }}
  ports:
    - {name: grpc, port: 4743, targetPort: grpc, appProtocol: grpc}
{{- include "headgate.disruptionBudget" (list . "envoy" $name) }}
{{- end }}
