# 100 requests a second for each API key, over all the pods together. In dry-run nothing is
# refused: `kubectl describe hrlp api` says what would have been.
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: api
spec:
  selector:
    matchLabels: {app: api}
  mode: DryRun
  limits:
    - {name: per-key, key: [{header: x-api-key}], limit: 100, per: 1s}
    # Invented keys get fresh buckets, so cap the sum too.
    - {name: total, limit: 5000, per: 1s}
