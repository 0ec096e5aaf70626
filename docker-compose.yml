# Everything on one machine, with every port on loopback. See docs/operations/deploy.md.
#
#   (umask 077; set -C; infra/new-secrets.sh > .env)
#   docker compose up --build --detach --scale persister=3
#
# To post to your webhooks, add SAFEPOINT_WEBHOOKS (or SAFEPOINT_HANDOFF_URL) and COMPOSE_PROFILES=handoffs to .env.
# To take contact centres' webhooks, put their variables in .env.webhooks.
# To change the policy, edit infra/kubernetes/base/safepoint.toml, then run `docker compose restart`.
# To apply retention, run `docker compose run --rm retention` from cron.
# To archive, put SAFEPOINT_ARCHIVE_URL and the store's credentials in .env.archive.
name: safepoint

x-environment: &environment
  SAFEPOINT_KAFKA: kafka:19092
  SAFEPOINT_REDIS_URL: redis://redis:6379
  SAFEPOINT_POSTGRES_URL: postgresql://safepoint@postgres:5432/safepoint
  SAFEPOINT_POSTGRES_PASSWORD: &postgres-password ${SAFEPOINT_POSTGRES_PASSWORD:?make .env with infra/new-secrets.sh}
  SAFEPOINT_CONFIG: /etc/safepoint/safepoint.toml
  SAFEPOINT_METRICS_HOST: 0.0.0.0
  SAFEPOINT_METRICS_PORT: "9464"

x-keys: &keys
  SAFEPOINT_ENCRYPTION_KEYS: ${SAFEPOINT_ENCRYPTION_KEYS:?make .env with infra/new-secrets.sh}

x-archive: &archive {path: .env.archive, required: false}

x-container: &container
  image: safepoint
  pull_policy: never # `migrate` builds it.
  environment: *environment
  volumes:
    - ./infra/kubernetes/base/safepoint.toml:/etc/safepoint/safepoint.toml:ro
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-timing: &timing
  interval: 15s
  timeout: 10s
  start_period: 2m
  start_interval: 2s

x-migrated: &migrated
  migrate: {condition: service_completed_successfully}
  redis: {condition: service_healthy}

# A consumer or a worker has no container name and no published port, so --scale can start any number.
x-service: &service
  <<: *container
  depends_on: *migrated
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    <<: *timing
    test:
      - CMD
      - python
      - -c
      - |
        from http.client import HTTPConnection
        service = HTTPConnection("127.0.0.1", 9464, timeout=5)
        service.request("GET", "/readyz")
        answer = service.getresponse()
        print(answer.read().decode())
        raise SystemExit(answer.status != 200)

services:
  migrate:
    <<: *container
    build: {context: ., dockerfile: infra/Dockerfile}
    pull_policy: build
    command: [migrate, --partitions, "12"]
    environment:
      <<: [*environment, *keys]
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}

  persister:
    <<: *service
    command: [serve, persister]

  gate:
    <<: *service
    command: [serve, gate]
    environment:
      <<: [*environment, *keys]

  hydrator:
    <<: *service
    command: [serve, hydrator]
    environment:
      <<: [*environment, *keys]

  tracer:
    <<: *service
    command: [serve, tracer]
    environment:
      <<: *environment
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318

  # It has nothing to do without an address, so it starts only with COMPOSE_PROFILES=handoffs.
  notifier:
    <<: *service
    profiles: [handoffs]
    command: [serve, notifier]
    environment:
      <<: [*environment, *keys]
      SAFEPOINT_HANDOFF_URL: ${SAFEPOINT_HANDOFF_URL:-}
      SAFEPOINT_HANDOFF_SECRET: ${SAFEPOINT_HANDOFF_SECRET:-}
      SAFEPOINT_WEBHOOKS: ${SAFEPOINT_WEBHOOKS:-}

  gateway:
    <<: *service
    command: [serve, gateway, --host, 0.0.0.0, --port, "8080"]
    ports: ["127.0.0.1:8080:8080"]
    env_file:
      - *archive
      - {path: .env.webhooks, required: false}
    environment:
      <<: [*environment, *keys]
      SAFEPOINT_GATEWAY_SECRET: ${SAFEPOINT_GATEWAY_SECRET:?make .env with infra/new-secrets.sh}

  console:
    <<: *service
    command: [serve, console, --host, 0.0.0.0, --port, "8750"]
    ports: ["127.0.0.1:8750:8750"]
    env_file: [*archive]
    environment:
      <<: [*environment, *keys]
      SAFEPOINT_CONSOLE_URL: http://127.0.0.1:8750
      SAFEPOINT_CONSOLE_SECRET: ${SAFEPOINT_CONSOLE_SECRET:?make .env with infra/new-secrets.sh}
      SAFEPOINT_CONSOLE_TRACE_URL: http://127.0.0.1:16686/trace/{trace_id}

  worker:
    <<: *service
    command: [worker, "example_agent:sp"]
    env_file: [*archive]
    environment:
      <<: [*environment, *keys]

  # One batch: docker compose run --rm retention
  retention:
    <<: *container
    profiles: [jobs]
    command: [retention, run]
    env_file: [*archive]
    depends_on: *migrated
    environment:
      <<: [*environment, *keys]

  kafka:
    image: apache/kafka:4.3.1
    restart: unless-stopped
    stop_grace_period: 1m
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      CLUSTER_ID: c2FmZXBvaW50LWthZmthIQ
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: CONTAINERS://:19092,HOST://:9092,CONTROLLER://:29093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:29093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data # The image's default is not on its volume.
    healthcheck:
      <<: *timing
      interval: 1m # Each check starts a JVM.
      timeout: 30s
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]

  redis:
    image: redis:8.10.1
    restart: unless-stopped
    command: [redis-server, --save, "", --appendonly, "no"]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      <<: *timing
      test: [CMD, redis-cli, -e, ping]

  postgres:
    image: postgres:18.6
    restart: unless-stopped
    stop_grace_period: 1m
    command: [postgres, -c, max_connections=300]
    shm_size: 256mb
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"] # From version 18 the image refuses a mount at .../data.
    environment:
      POSTGRES_USER: safepoint
      POSTGRES_PASSWORD: *postgres-password
    healthcheck:
      <<: *timing
      # Over TCP: on the first start, a temporary server answers on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, safepoint]

  collector:
    image: safepoint-collector
    pull_policy: build
    build:
      context: infra/otel
      # The Collector's image holds no other program, so a health check needs one added.
      dockerfile_inline: |
        FROM ghcr.io/open-telemetry/opentelemetry-collector-releases/opentelemetry-collector-contrib:0.159.0
        COPY --from=busybox:1.37.0-musl /bin/busybox /busybox
    restart: unless-stopped
    volumes: ["./infra/otel/collector.yaml:/etc/otelcol-contrib/config.yaml:ro"]
    depends_on:
      jaeger: {condition: service_healthy}
    healthcheck:
      <<: *timing
      test: [CMD, /busybox, wget, -qO-, "http://127.0.0.1:13133/"]

  jaeger:
    image: quay.io/jaegertracing/jaeger:2.19.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      <<: *timing
      test: [CMD, wget, -qO-, "http://127.0.0.1:13133/status"]

  prometheus:
    image: quay.io/prometheus/prometheus:v3.13.1
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./infra/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *timing
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:13.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./infra/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./infra/grafana/dashboards:/etc/grafana/dashboards:ro
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true" # Or admin/admin would sign in.
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *timing
      test: [CMD, curl, -fsS, "http://127.0.0.1:3000/api/health"]

volumes:
  kafka:
  postgres:
  prometheus:
