# Tenants share a fleet of vLLM servers. A gateway in front names the tenant in a header.
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  llm:
    # These servers run a Qwen model. Without this line, text gets the fast estimate.
    tokenizer: Qwen2
    # What a call without max_tokens holds until it ends.
    defaultMaxOutput: 2048
  limits:
    - name: tenant-tpm
      unit: Tokens
      limit: "200k"
      per: 1m
      key: [{header: x-tenant, reveal: true}]
      overrides:
        - {key: [research], limit: "1M"}
    # The fleet runs 64 calls at once. When more arrive, tenants take turns, and chat goes first.
    - name: slots
      unit: Concurrent
      limit: 64
      match: [{methods: [POST]}]
      maxDelay: 60s
      share:
        by: [{header: x-tenant, reveal: true}]
        priorities:
          - {name: interactive, match: [{headers: [{name: x-workload, exact: chat}]}]}
    # Invented tenant names get fresh buckets, so cap the sum too.
    - {name: fleet-tpm, unit: Tokens, limit: "5M", per: 1m, maxDelay: 5s}
