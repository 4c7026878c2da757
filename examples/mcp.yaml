# An MCP server: a rate for each user and tool. Connecting and listing tools are not limited.
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: mcp
spec:
  selector:
    matchLabels: {app: mcp}
  response:
    # A JSON-RPC error, whose message the client can show to its model.
    body: >-
      {"jsonrpc": "2.0", "id": null, "error": {"code": 429, "message": "${detail}",
      "data": {"retryAfter": ${retryAfter}}}}
  limits:
    - name: each-tool
      match:
        - path: {prefix: /mcp}
          body: [{name: method, exact: tools/call}]
      key: [{header: authorization}, {bodyField: params.name}]
      limit: 30
      per: 1m
    # A body over 1 MiB is not read. It might be an export, so it is charged here too.
    - name: export
      match:
        - path: {prefix: /mcp}
          body: [{name: method, exact: tools/call}, {name: params.name, exact: export}]
      key: [{header: authorization}]
      limit: 2
      per: 1h
    # Invented tokens and tool names get fresh buckets, so cap the sum too.
    - name: all-tools
      match:
        - path: {prefix: /mcp}
          body: [{name: method, exact: tools/call}]
      limit: 200
      per: 1s
