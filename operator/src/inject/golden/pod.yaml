# The input of the golden tests. `UPDATE_GENERATED=1 cargo test` rewrites the outputs.
apiVersion: v1
kind: Pod
metadata:
  generateName: shop-
  annotations:
    headgate.dev/skip-ports: "3306"
    headgate.dev/memory-limit: 1Gi
spec:
  initContainers:
    - {name: migrate, image: migrate, fieldOfALaterKubernetes: kept}
    - name: logs
      image: logs
      restartPolicy: Always
      ports: [{name: logs, containerPort: 9000}]
      startupProbe: {tcpSocket: {port: logs}}
  containers:
    - name: web
      image: web
      ports:
        - {name: http, containerPort: 8080}
        - {containerPort: 8443}
        - {name: dns, containerPort: 53, protocol: UDP}
      readinessProbe:
        httpGet: {port: http, path: /ready, httpHeaders: [{name: Token, value: $(SECRET)}]}
        periodSeconds: 2
      livenessProbe: {httpGet: {port: 8443, path: /live, scheme: HTTPS}}
      startupProbe: {grpc: {port: 8080, service: shop}}
      lifecycle:
        preStop: {httpGet: {port: http, path: /drain}}
        postStart: {httpGet: {host: registry.example.com, port: 80}}
    - name: db
      image: db
      ports: [{name: mysql, containerPort: 3306}]
      readinessProbe: {tcpSocket: {port: 3306}}
      livenessProbe: {exec: {command: [ping]}}
