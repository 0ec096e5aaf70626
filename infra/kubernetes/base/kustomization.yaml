# The services, without Kafka, Redis or Postgres. Your overlay gives the image and the addresses: see docs/operations/deploy.md.
#
# The pods read these objects:
#   ConfigMap settings   Every setting that is no secret. A change restarts the services.
#   ConfigMap policy     safepoint.toml. Give yours with `behavior: replace`.
#   Secret safepoint     What new-secrets.sh prints, and SAFEPOINT_REDIS_PASSWORD and SAFEPOINT_KAFKA_PASSWORD if you
#                        need them. With your own Postgres, put its password in. Each pod gets only the keys that it
#                        needs. After a change, run `kubectl -n safepoint rollout restart deployment`.
#   Secret webhooks      Optional: contact centres' variables, for the gateway.
#   Secret archive       Optional: SAFEPOINT_ARCHIVE_URL and the store's credentials. No pod mounts a folder for one.
#   Secret certificates  Optional: files, which are mounted in /etc/safepoint-certificates.
#
# Pods run as the ServiceAccount `default`. Associate your IAM role with it, or patch in a `serviceAccountName`.
# If you have no webhook, remove the notifier's Deployment, ScaledObject and disruption budget with `$patch: delete`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: safepoint

resources:
  - namespace.yaml
  - jobs.yaml
  - consumers.yaml
  - gateway.yaml
  - console.yaml
  - worker.yaml
  - scaling.yaml
  - disruption-budgets.yaml
  - network-policies.yaml

labels:
  - pairs: {app.kubernetes.io/part-of: safepoint}
    includeTemplates: true

configMapGenerator:
  - name: settings
    literals:
      - SAFEPOINT_NAMESPACE=safepoint
      - SAFEPOINT_CONFIG=/etc/safepoint/safepoint.toml
      - SAFEPOINT_METRICS_HOST=0.0.0.0
      - SAFEPOINT_METRICS_PORT=9464
      - KEDA_KAFKA_TLS=disable # Before 2.20, KEDA takes an unset variable for a wrong value, and scales nothing.
  - name: policy
    files: [safepoint.toml]

patches:
  - path: patches/pod.yaml
    target: {kind: Deployment|Job}
  - path: patches/service.yaml
    target: {kind: Deployment}
  - path: patches/keys.yaml
    target: {kind: Deployment|Job, name: gate|hydrator|notifier|gateway|console|worker|migrate}
  - path: patches/http.yaml
    target: {kind: Deployment, name: gateway|console}
  - target: {kind: Deployment, name: gateway}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {secretRef: {name: webhooks, optional: true}}
  # The archive's credentials, for whatever reads runs. jobs.yaml gives them to retention.
  - target: {kind: Deployment, name: gateway|console|worker}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {secretRef: {name: archive, optional: true}}
  - path: patches/scaling.yaml
    target: {kind: ScaledObject}
