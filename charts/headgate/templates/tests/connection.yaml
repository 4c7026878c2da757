# Passes once a real sidecar has proved its pod to the operator and received its config.
apiVersion: v1
kind: Pod
metadata:
  {{- include "headgate.metadata" (list . (printf "%s-test" (include "headgate.fullname" .))) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  {{- include "headgate.pod" . | nindent 2 }}
  {{- include "headgate.sidecarVolumes" . | nindent 2 }}
  nodeSelector: {{ toJson .Values.operator.nodeSelector }}
  tolerations: {{ toJson .Values.operator.tolerations }}
  initContainers:
    - {{ include "headgate.sidecar" . | indent 6 | trim }}
      restartPolicy: Always
      resources: {{ toJson .Values.sidecar.resources }}
  containers:
    - name: test
      {{- include "headgate.container" . | nindent 6 }}
      command: [/headgate-sidecar, wait, "http://127.0.0.1:4741/metrics", --line=headgate_operator_connected 1]
      resources: {{ toJson .Values.sidecar.resources }}
