# None has `replicas`, or each apply would undo what KEDA chose. None has a CPU limit: a copy uses one core at most.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: persister
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: persister}
  template:
    metadata:
      labels: {app.kubernetes.io/name: persister}
    spec:
      containers:
        - name: safepoint
          image: safepoint
          args: [serve, persister]
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gate
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gate}
    spec:
      containers:
        - name: safepoint
          image: safepoint
          args: [serve, gate]
          resources:
            requests: {cpu: 250m, memory: 192Mi}
            limits: {memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hydrator
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hydrator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hydrator}
    spec:
      containers:
        - name: safepoint
          image: safepoint
          args: [serve, hydrator]
          resources:
            requests: {cpu: 250m, memory: 192Mi}
            limits: {memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tracer
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tracer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tracer}
    spec:
      containers:
        - name: safepoint
          image: safepoint
          args: [serve, tracer]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: notifier
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: notifier}
  template:
    metadata:
      labels: {app.kubernetes.io/name: notifier}
    spec:
      containers:
        - name: safepoint
          image: safepoint
          args: [serve, notifier]
          env:
            - name: SAFEPOINT_HANDOFF_SECRET
              valueFrom: {secretKeyRef: {name: safepoint, key: SAFEPOINT_HANDOFF_SECRET}}
            - name: SAFEPOINT_WEBHOOKS
              valueFrom: {secretKeyRef: {name: safepoint, key: SAFEPOINT_WEBHOOKS, optional: true}}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
