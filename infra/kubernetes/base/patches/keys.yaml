# For the services that read customers' content, which the persister and the tracer do not, and for the migration,
# which declares the namespace encrypted.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: safepoint
          env:
            - name: SAFEPOINT_ENCRYPTION_KEYS
              valueFrom: {secretKeyRef: {name: safepoint, key: SAFEPOINT_ENCRYPTION_KEYS}}
