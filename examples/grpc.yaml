# A gRPC method is the path /package.Service/Method, and metadata are headers. A refused call gets
# RESOURCE_EXHAUSTED with a pushback. A stream is charged once, when it opens.
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: search
spec:
  selector:
    matchLabels: {app: search}
  limits:
    - name: calls
      except:
        - path: {prefix: /grpc.health.v1.Health}
      key: [{header: tenant}]
      limit: 200
      per: 1s
    - name: reindex
      match:
        - path: {exact: /shop.Search/Reindex}
      key: [{header: tenant}]
      limit: 2
      per: 1h
    - name: open-streams
      match:
        - path: {exact: /shop.Search/Watch}
      key: [{header: tenant}]
      unit: Concurrent
      limit: 10
