# A VolumeSnapshotClass has no schedule and prunes nothing. This does both, with snapshot.py.
#
# To take a snapshot now, and keep it from being pruned:
#   kubectl -n safepoint create job --from=cronjob/snapshot before-upgrade
#   kubectl -n safepoint label volumesnapshot before-upgrade safepoint-scheduled-
apiVersion: batch/v1
kind: CronJob
metadata:
  name: snapshot
spec:
  schedule: "0 */6 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 5
      activeDeadlineSeconds: 19800 # A large volume's first snapshot takes hours.
      template:
        metadata:
          labels: {app.kubernetes.io/name: snapshot}
        spec:
          restartPolicy: Never
          serviceAccountName: snapshot
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: snapshot
              image: safepoint
              command: [python, /snapshot/snapshot.py]
              args:
                - --name=$(JOB_NAME) # So a retry waits for the same snapshot, and takes no second one.
                - --claim=data-postgres-0
                - --snapshot-class=agent-checkpoint-snapshots
                - --keep-days=5 # The log refills only a snapshot that is younger than its own 7 days.
              env:
                - name: JOB_NAME
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
              resources:
                requests: {cpu: 10m, memory: 64Mi}
                limits: {memory: 128Mi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: script, mountPath: /snapshot, readOnly: true}
          volumes:
            - {name: script, configMap: {name: snapshot}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: snapshot
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: snapshot
rules:
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [create, get, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: snapshot
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: snapshot}
subjects:
  - {kind: ServiceAccount, name: snapshot}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: to-kubernetes
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: snapshot}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 443}, {port: 6443}]
