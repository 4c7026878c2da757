# What all the cluster tests share.
apiVersion: v1
kind: Namespace
metadata:
  name: headgate
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# The one namespace whose Secrets the operator may read.
apiVersion: v1
kind: Namespace
metadata:
  name: e2e-secrets
  labels: {headgate.dev/inject: enabled}
---
apiVersion: v1
kind: Namespace
metadata: {name: e2e-client}
---
# Calls and load come from this pod, which also stands in for an LLM provider.
apiVersion: apps/v1
kind: Deployment
metadata: {name: client, namespace: e2e-client}
spec:
  selector: {matchLabels: {app: client}}
  strategy: {type: Recreate}
  template:
    metadata:
      labels: {app: client}
      annotations: {image: "IMAGE_DIGEST"}
    spec:
      containers:
        - name: client
          image: localhost/headgate-testapp:dev
          command: [/headgate-testapp, serve]
          # Keeps the load on time on a busy node.
          resources: {requests: {cpu: 100m}}
---
apiVersion: v1
kind: Service
metadata: {name: provider, namespace: e2e-client}
spec:
  selector: {app: client}
  ports: [{port: 80, targetPort: 8080}]
