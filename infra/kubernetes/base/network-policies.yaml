# Everything is denied but what is listed. The servers may be anywhere, so the ways to them are by port alone.
# A load balancer that targets pods directly needs an `ipBlock` rule of your own. If Kafka's sign-in asks a token
# endpoint, add `persister`, `gate` and `migrate` to the policy `to-https`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all-but-dns
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: safepoint}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: to-servers
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [migrate, retention, persister, gate, hydrator, tracer, notifier, gateway, console, worker]
  policyTypes: [Egress]
  egress:
    - ports:
        - {port: 9092, endPort: 9098} # Kafka: plain, TLS and SASL listeners
        - {port: 6379, endPort: 6380} # Redis
        - {port: 26379} # Redis Sentinel
        - {port: 5432} # Postgres
        - {port: 6432} # PgBouncer
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: to-collector
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tracer}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 4318}, {port: 443}]
---
# The archive, context loaders, the handoff webhook, the identity provider, and agents' models and tools.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: to-https
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [retention, hydrator, gateway, notifier, console, worker]
  policyTypes: [Egress]
  egress:
    - ports: [{port: 443}]
---
# EKS Pod Identity's agent on the node, which gives the credentials for an archive in S3 and for MSK.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: to-pod-identity
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [migrate, retention, persister, gate, hydrator, tracer, notifier, gateway, console, worker]
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: {cidr: 169.254.170.23/32}
        - ipBlock: {cidr: "fd00:ec2::23/128"}
      ports: [{port: 80}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-clients
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [gateway, console]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {matchLabels: {safepoint-client: "true"}}
      ports: [{port: 8080}, {port: 8750}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-prometheus
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: safepoint}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {matchLabels: {safepoint-monitoring: "true"}}
      ports: [{port: 9464}]
