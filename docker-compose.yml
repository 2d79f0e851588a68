# ClickHouse, the service, and a collector for this machine. docs/service.md explains the set-up.
#
#   docker compose up --detach --build
#   docker compose --profile demo up --detach --build     # with a simulated node
name: flopledger

x-flopledger: &flopledger
  image: flopledger:0.1.0
  restart: unless-stopped
  init: true

# These wait for the service, whose build makes their image.
x-helper: &helper
  <<: *flopledger
  pull_policy: never
  depends_on:
    flopledger:
      condition: service_healthy

x-collector: &collector
  image: otel/opentelemetry-collector-contrib:0.165.0
  restart: unless-stopped
  # Root, to read the kernel log and every user's files.
  user: "0:0"
  cap_drop: [ALL]
  cap_add: [DAC_READ_SEARCH]
  command:
    - --feature-gates=stanza.synchronousLogEmitter
    - --config=/etc/flopledger/node.yaml
    - --config=/etc/flopledger/health.yaml
  healthcheck:
    # The image holds no other program. This one fails unless the health port answers 200.
    test:
      - CMD
      - /otelcol-contrib
      - validate
      - --config=http://localhost:13133/
      - --config=/etc/flopledger/node.yaml
    interval: 30s
    timeout: 10s
    start_period: 20s
  depends_on:
    flopledger:
      condition: service_healthy

x-collector-environment: &collector-environment
  FLOPLEDGER_ENDPOINT: http://flopledger:4318
  FLOPLEDGER_WRITE_TOKEN: &write-token ${FLOPLEDGER_WRITE_TOKEN:?set it in .env}

services:
  clickhouse:
    image: clickhouse/clickhouse-server:26.11
    restart: unless-stopped
    environment:
      CLICKHOUSE_DB: flopledger
      CLICKHOUSE_USER: flopledger
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set it in .env}
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: "1"
    ulimits:
      nofile: 262144
    volumes:
      - clickhouse:/var/lib/clickhouse
    healthcheck:
      # By name: while the image sets itself up, a server answers on loopback only.
      test: [CMD, wget, --quiet, --output-document=/dev/null, "http://clickhouse:8123/ping"]
      interval: 5s
      timeout: 5s
      start_period: 60s

  flopledger:
    <<: *flopledger
    build: .
    command: [serve]
    environment:
      FLOPLEDGER_STORE: http://flopledger:${CLICKHOUSE_PASSWORD}@clickhouse:8123/flopledger
      FLOPLEDGER_LISTEN: 0.0.0.0
      FLOPLEDGER_PUBLIC_URL: ${FLOPLEDGER_PUBLIC_URL:-http://localhost:8501}
      FLOPLEDGER_WRITE_TOKEN: *write-token
      FLOPLEDGER_READ_TOKEN: ${FLOPLEDGER_READ_TOKEN:?set it in .env}
      FLOPLEDGER_WEBHOOK: ${FLOPLEDGER_WEBHOOK:-}
      FLOPLEDGER_WEBHOOK_SECRET: ${FLOPLEDGER_WEBHOOK_SECRET:-}
      FLOPLEDGER_HEARTBEAT_URL: ${FLOPLEDGER_HEARTBEAT_URL:-}
    ports:
      - ${FLOPLEDGER_PUBLISH:-127.0.0.1}:4317:4317
      - ${FLOPLEDGER_PUBLISH:-127.0.0.1}:4318:4318
      - ${FLOPLEDGER_PUBLISH:-127.0.0.1}:8123:8123
      - ${FLOPLEDGER_PUBLISH:-127.0.0.1}:8501:8501
    volumes:
      - flopledger:/var/lib/flopledger
    stop_grace_period: 60s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as web; web.urlopen("http://127.0.0.1:4318/readyz")
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on:
      clickhouse:
        condition: service_healthy

  collector:
    <<: *collector
    environment:
      <<: *collector-environment
      FLOPLEDGER_NODE: ${FLOPLEDGER_NODE:?set it in .env to this machine's short host name}
      FLOPLEDGER_DCGM_EXPORTER: ${FLOPLEDGER_DCGM_EXPORTER:-host.docker.internal:9400}
      FLOPLEDGER_KERNEL_LOG: /host/log/kern.log
      FLOPLEDGER_TZ: ${FLOPLEDGER_TZ:-}
    extra_hosts:
      - host.docker.internal:host-gateway
    volumes:
      - ./ingest/collector:/etc/flopledger:ro
      - ${FLOPLEDGER_TRACE_DIR:-/var/log/flopledger}:/var/log/flopledger:ro
      - /var/log:/host/log:ro
      - collector:/var/lib/flopledger-collector

  trimmer:
    <<: *helper
    user: "0:0"
    cap_drop: [ALL]
    cap_add: [DAC_OVERRIDE, FOWNER]
    network_mode: none
    entrypoint: [python, -m, flopledger.ingest.collector.trim_traces]
    command: [/var/log/flopledger, "--host=${FLOPLEDGER_NODE}", --every-s=30]
    volumes:
      - ${FLOPLEDGER_TRACE_DIR:-/var/log/flopledger}:/var/log/flopledger

  demo-node:
    <<: *helper
    profiles: [demo]
    entrypoint: [python, -m, flopledger.simulator.live_node]
    command: [/var/log/flopledger, "--endpoint=http://flopledger:4318", --listen=0.0.0.0]
    environment:
      FLOPLEDGER_WRITE_TOKEN: *write-token
    volumes:
      - demo-files:/var/log/flopledger
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as web; web.urlopen("http://127.0.0.1:9400/metrics")
      interval: 10s
      timeout: 5s

  demo-collector:
    <<: *collector
    profiles: [demo]
    environment:
      <<: *collector-environment
      FLOPLEDGER_NODE: simulated-01
      FLOPLEDGER_DCGM_EXPORTER: demo-node:9400
    volumes:
      - ./ingest/collector:/etc/flopledger:ro
      - demo-files:/var/log/flopledger:ro
      - demo-collector:/var/lib/flopledger-collector
    depends_on:
      flopledger:
        condition: service_healthy
      demo-node:
        condition: service_healthy

volumes:
  clickhouse:
  flopledger:
  collector:
  demo-collector:
  demo-files:
