# Slows password guessing. Only failed logins count.
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: login
spec:
  selector:
    matchLabels: {app: web}
  # One proxy, the ingress, stands before the pods and appends the client's address.
  trustedHops: 1
  response:
    headers: []  # a guesser need not be told how many tries are left
  limits:
    - name: per-account
      match: &login
        - {path: {exact: /login}, methods: [POST]}
      key: [{bodyField: username}]
      limit: 5
      per: 15m
      chargeOn: &failures {statuses: [401, 403]}
    - name: per-address
      match: *login
      key: [{from: ClientIP}]
      limit: 20
      per: 15m
      chargeOn: *failures
      blockFor: 1h
