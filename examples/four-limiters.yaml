# The four kinds of limiter that Stripe describes in "Scaling your API with rate limiters".
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: payments
spec:
  selector:
    matchLabels: {app: payments}
  limits:
    # 1. A request rate for each user, with room for bursts.
    - name: rate
      key: [{header: authorization}]
      limit: 100
      per: 1s
      burst: 500
    # 2. Requests in progress for each user.
    - name: in-progress
      key: [{header: authorization}]
      unit: Concurrent
      limit: 20
    # 3. Of a fleet that can serve 1,000 at once, a fifth is kept for critical calls.
    - name: fleet
      except: &critical
        - {path: {prefix: /v1/charges}, methods: [POST]}
      unit: Concurrent
      limit: 800
  # 4. A busy pod sheds test traffic first, then reads, then other writes.
  shedding:
    maxInFlight: 100
    tiers:
      - name: test-mode
        match:
          - headers: [{name: authorization, prefix: Bearer test_}]
        shedAtPercent: 10
      - {name: critical, match: *critical, shedAtPercent: 100}
      - {name: reads, match: [{methods: [GET, HEAD]}], shedAtPercent: 70}
      - {name: writes, shedAtPercent: 85}
