# Answers the Envoy configured in docs/envoy.yaml, on the pods that the chart's
# `envoy.enabled` runs.
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: edge
spec:
  selector:
    matchLabels: {app: headgate-rls}
  envoy: {domain: edge}
  limits:
    - name: login
      descriptor: [{key: generic_key, value: login}, {key: remote_address}]
      limit: 5
      per: 1m
    - name: per-key
      descriptor: [{key: api_key}]
      limit: 60
      per: 1h
