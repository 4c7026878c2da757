# A rate for each plan, a daily quota on the free one, and little for unknown callers.
# The keys here are "free-key", "pro-key" and "big-key": printf %s free-key | sha256sum
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: plans
spec:
  selector:
    matchLabels: {app: api}
  consumers:
    - name: hobby
      keySha256: ["0c7e232ca6aa55ab05a0287b1c4198c7b4275500bce25c40b5a6aa7d564d3c45"]
      labels: {plan: free}
    - name: shop
      keySha256: ["344914c72e5b6734f125bc9779485eb91b91f7bc43c037cc7b109a1678c852b9"]
      labels: {plan: pro}
    - name: bank
      keySha256: ["0b5ad12684c9cd50688003294a9afdfb378ce46604e8505d2cf9772777204783"]
      labels: {plan: pro}
  limits:
    - name: anonymous
      match: [{authenticated: false}]
      key: [{from: ClientIP}]
      limit: 3
      per: 1m
    - name: free
      match: [{consumerLabels: {plan: free}}]
      key: [{from: Consumer}]
      limit: 10
      per: 1m
    - name: free-daily
      match: [{consumerLabels: {plan: free}}]
      key: [{from: Consumer}]
      limit: 1000
      per: 1d
    - name: pro
      match: [{consumerLabels: {plan: pro}}]
      key: [{from: Consumer}]
      limit: 600
      per: 1m
      overrides:
        - {key: [bank], limit: 6000}
