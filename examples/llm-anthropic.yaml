# Anthropic limits requests, input tokens and output tokens separately.
# The apps keep their API key and set ANTHROPIC_BASE_URL=http://127.0.0.1:4740/anthropic
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: anthropic
spec:
  selector:
    matchLabels: {uses: anthropic}
  egress:
    name: anthropic
    targets:
      - {name: main, url: https://api.anthropic.com}
    retry: {attempts: 3}
    # Other users of the account show in Anthropic's remaining-quota headers.
    followHeaders: true
  llm:
    # Output is charged as it is produced, so a large max_tokens holds nothing back.
    accounting: Anthropic
    # Claude's tokenizer is not public, so reserve more than the estimate.
    marginPercent: 20
  limits:
    - {name: rpm, limit: 1000, per: 1m, key: [{from: Model}], maxDelay: 30s}
    - {name: itpm, unit: InputTokens, limit: "450k", per: 1m, key: [{from: Model}], maxDelay: 30s}
    - {name: otpm, unit: OutputTokens, limit: "90k", per: 1m, key: [{from: Model}], maxDelay: 30s}
