# Many pods share one OpenAI account, and stay under its RPM, its TPM and a monthly budget.
# The apps keep their API key and set OPENAI_BASE_URL=http://127.0.0.1:4740/openai/v1
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: openai
spec:
  selector:
    matchLabels: {uses: openai}
  egress:
    name: openai
    targets:
      - {name: main, url: https://api.openai.com}
    retry: {attempts: 3}
  llm:
    # Copy your own prices. A model that is not listed is refused.
    prices:
      - {model: "gpt-4o*", input: "2.50", cachedInput: "1.25", output: "10"}
      - {model: "gpt-4o-mini*", input: "0.15", cachedInput: "0.075", output: "0.60"}
      - {model: text-embedding-3-small, input: "0.02"}
    # Count tokens against the limits the way OpenAI does.
    accounting: OpenAI
  limits:
    # Each burst is below the account's, to leave room for calls that arrive unevenly.
    - {name: rpm, limit: 5000, per: 1m, burst: 4000, key: [{from: Model}], maxDelay: 30s}
    - {name: tpm, unit: Tokens, limit: "2M", per: 1m, burst: "1600k", key: [{from: Model}], maxDelay: 30s}
    - {name: spend, unit: Cost, limit: "900", per: 1mo}
