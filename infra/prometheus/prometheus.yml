# For docker-compose.yml. docs/operations/monitoring.md says what another Prometheus needs.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: safepoint
    # A service's name gives the address of each of its copies.
    dns_sd_configs:
      - names: [persister, gate, hydrator, tracer, notifier, gateway, console, worker]
        type: A
        port: 9464
        refresh_interval: 10s
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: service
