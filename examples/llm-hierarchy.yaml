# Callers hold keys of your own, with limits for each key, team and customer. Headgate swaps in the
# provider's key, and fails over to a second provider when the first is spent or down.
# The apps set OPENAI_BASE_URL=http://127.0.0.1:4740/llm/v1
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: llm
spec:
  selector:
    matchLabels: {uses: llm}
  egress:
    name: llm
    targets:
      - name: main
        url: https://api.openai.com
        credential: {secretRef: {name: openai, key: token}}
      - name: spare
        url: https://llm.example.com
        models: ["gpt-4o*"]
        credential: {secretRef: {name: spare, key: token}}
  consumers:
    # printf %s example-key-ann | sha256sum
    - name: ann
      keySha256: [1ca588dad8b04f3620a1e351dc8644736da0c7fe321c404ec56a4c8142674aff]
      labels: {team: search, customer: acme}
    # printf %s example-key-bob | sha256sum
    - name: bob
      keySha256: [06278711905e2e21353ab0bc7546c4fad84b7cb0fea44e0ecf12b08434947050]
      labels: {team: support, customer: acme}
  llm:
    prices:
      - {model: "gpt-4o*", input: "2.50", cachedInput: "1.25", output: "10"}
  limits:
    - {name: strangers, limit: 0, per: 1m, match: [{authenticated: false}]}
    - {name: key, unit: Tokens, limit: "100k", per: 1m, key: [{from: Consumer}]}
    - {name: team, unit: Cost, limit: "200", per: 1mo, key: [{consumerLabel: team}]}
    - {name: customer, unit: Cost, limit: "1000", per: 1mo, key: [{consumerLabel: customer}]}
    # When one of these is spent, calls skip its target.
    - {name: main-tpm, targets: [main], unit: Tokens, limit: "2M", per: 1m}
    - {name: spare-tpm, targets: [spare], unit: Tokens, limit: "500k", per: 1m, maxDelay: 10s}
---
apiVersion: v1
kind: Secret
metadata:
  name: openai
  annotations: {headgate.dev/host: api.openai.com}
stringData: {token: replace-with-the-main-key}
---
apiVersion: v1
kind: Secret
metadata:
  name: spare
  annotations: {headgate.dev/host: llm.example.com}
stringData: {token: replace-with-the-spare-key}
