# Each consumer is scaled by its own group's lag, with a trigger for each topic that it reads.
#
# Groups and topics start with SAFEPOINT_NAMESPACE. `lagThreshold` is the lag allowed for each copy. Offsets are
# committed once a second, so a copy that keeps up still shows up to a second's records. Lag that stands still is left
# out: it means that Postgres or a receiver is down, which more copies would not cure.
#
# What your overlay may have to change:
# - KEDA resolves SAFEPOINT_KAFKA from its own namespace, so give a name that works there too.
# - For another SAFEPOINT_NAMESPACE, put that prefix in each trigger's `consumerGroup` and `topic`.
# - For more than 12 partitions, patch the migration's `--partitions` and each `maxReplicaCount` before the first apply.
# - For TLS or SASL, add KEDA_KAFKA_TLS=enable and KEDA_KAFKA_SASL=scram_sha512 (or scram_sha256, plaintext) to the
#   ConfigMap `settings`. For a private CA or a client certificate, add `ca`, `cert` and `key` to the
#   TriggerAuthentication `kafka`. For OAuth or MSK IAM, give it KEDA's own parameters.
# - The gateway, the console and the worker are not scaled. Set their `replicas`.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: persister
spec:
  scaleTargetRef: {name: persister}
  minReplicaCount: 2
  triggers:
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServersFromEnv: SAFEPOINT_KAFKA
        consumerGroup: safepoint.persister
        topic: safepoint.checkpoints
        lagThreshold: "5000"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServersFromEnv: SAFEPOINT_KAFKA
        consumerGroup: safepoint.persister
        topic: safepoint.profiles
        lagThreshold: "5000"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: gate
spec:
  scaleTargetRef: {name: gate}
  minReplicaCount: 2
  triggers:
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServersFromEnv: SAFEPOINT_KAFKA
        consumerGroup: safepoint.gate
        topic: safepoint.claims
        lagThreshold: "2500"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: hydrator
spec:
  scaleTargetRef: {name: hydrator}
  minReplicaCount: 2
  triggers:
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServersFromEnv: SAFEPOINT_KAFKA
        consumerGroup: safepoint.hydrator
        topic: safepoint.contacts
        lagThreshold: "500"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tracer
spec:
  scaleTargetRef: {name: tracer}
  minReplicaCount: 1
  triggers:
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServersFromEnv: SAFEPOINT_KAFKA
        consumerGroup: safepoint.tracer
        topic: safepoint.checkpoints
        lagThreshold: "5000"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServersFromEnv: SAFEPOINT_KAFKA
        consumerGroup: safepoint.tracer
        topic: safepoint.steps
        lagThreshold: "5000"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: notifier
spec:
  scaleTargetRef: {name: notifier}
  minReplicaCount: 1
  triggers:
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServersFromEnv: SAFEPOINT_KAFKA
        consumerGroup: safepoint.notifier
        topic: safepoint.handoffs
        lagThreshold: "20"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
---
# KEDA signs in to Kafka as the consumer does, from its environment. It has its own words for the two KEDA_ settings.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: kafka
spec:
  env:
    - {parameter: username, name: SAFEPOINT_KAFKA_USERNAME}
    - {parameter: password, name: SAFEPOINT_KAFKA_PASSWORD}
    - {parameter: sasl, name: KEDA_KAFKA_SASL}
    - {parameter: tls, name: KEDA_KAFKA_TLS}
