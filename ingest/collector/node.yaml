# The OpenTelemetry Collector (contrib) on one GPU node. docs/collector.md lists the variables.
#
#   otelcol-contrib --feature-gates=stanza.synchronousLogEmitter --config node.yaml
#
# The gate makes the collector queue a line on disk before it records having read it.

extensions:
  file_storage:
    directory: ${env:FLOPLEDGER_STATE_DIR:-/var/lib/flopledger-collector}
    create_directory: true
    fsync: true
    compaction:
      directory: ${env:FLOPLEDGER_STATE_DIR:-/var/lib/flopledger-collector}
      on_rebound: true
      cleanup_on_start: true

receivers:
  prometheus/dcgm:
    config:
      scrape_configs:
        - job_name: dcgm-exporter
          scrape_interval: ${env:FLOPLEDGER_SCRAPE_INTERVAL:-15s}
          static_configs:
            - targets: ["${env:FLOPLEDGER_DCGM_EXPORTER:-localhost:9400}"]

  file_log/inspector:
    <<: &tail
      start_at: beginning
      include_file_name: false
      include_file_path: true
      storage: file_storage
      poll_interval: 1s
      # Only whole lines: a writer can pause in the middle of one for any length of time.
      force_flush_period: 0
      retry_on_failure:
        enabled: true
        max_elapsed_time: 0
    # Shared storage shows every node's files, and the Inspector names each after its host.
    include:
      - ${env:FLOPLEDGER_TRACE_DIR:-/var/log/flopledger}/**/${env:FLOPLEDGER_HOSTNAME:-${env:FLOPLEDGER_NODE}}-pid*.log
      - ${env:FLOPLEDGER_TRACE_DIR:-/var/log/flopledger}/**/${env:FLOPLEDGER_HOSTNAME:-${env:FLOPLEDGER_NODE}}.*-pid*.log
    attributes:
      flopledger.format: nccl_inspector
    operators:
      # What trim_traces.py has freed reads as zeros.
      - id: drop_trimmed
        type: filter
        expr: body contains "\x00"
      # From format v4.3, the lines of a batch share the header on its first line.
      - id: join_batches
        type: recombine
        if: not (body startsWith '{"header"' and body contains '_perf"')
        is_first_entry: body startsWith '{"header"'
        combine_field: body
        max_batch_size: 0
        max_unmatched_batch_size: 1
        max_log_size: 24MiB
      - id: read_time
        type: regex_parser
        if: ${env:FLOPLEDGER_SAMPLE_PERIOD_S:-0} > 0
        regex: '"dump_timestamp_us":\s*(?P<dump_us>\d{1,18})'
        on_error: send_quiet
      # Windows are aligned to the epoch, so every node keeps the same ones.
      - id: sample
        type: filter
        expr: >-
          attributes.dump_us != nil and
          int(attributes.dump_us) % (max(${env:FLOPLEDGER_SAMPLE_PERIOD_S:-0}, 1) * 1000000)
          >= ${env:FLOPLEDGER_SAMPLE_WINDOW_S:-60} * 1000000
      - id: mark_window
        type: add
        if: attributes.dump_us != nil
        field: attributes["flopledger.sample_window_s"]
        value: ${env:FLOPLEDGER_SAMPLE_WINDOW_S:-60}
      - id: mark_period
        type: add
        if: attributes.dump_us != nil
        field: attributes["flopledger.sample_period_s"]
        value: ${env:FLOPLEDGER_SAMPLE_PERIOD_S:-0}
      - id: forget_time
        type: remove
        if: attributes.dump_us != nil
        field: attributes.dump_us

  file_log/trainer:
    <<: *tail
    include:
      - ${env:FLOPLEDGER_LOG_DIR:-/var/log/flopledger}/**/*.${env:FLOPLEDGER_HOSTNAME:-${env:FLOPLEDGER_NODE}}.{out,err,log}
    exclude_older_than: 168h
    # A file is known by its first bytes, and two jobs can begin with the same long banner.
    fingerprint_size: 128KiB
    poll_interval: 5s
    include_file_record_number: true
    preserve_leading_whitespaces: true
    preserve_trailing_whitespaces: true
    attributes:
      flopledger.format: trainer
      flopledger.tz: ${env:FLOPLEDGER_TZ:-}

  file_log/kernel:
    <<: *tail
    include:
      - ${env:FLOPLEDGER_KERNEL_LOG:-/var/log/kern.log}
    attributes:
      flopledger.format: kernel_log
      flopledger.tz: ${env:FLOPLEDGER_TZ:-}
    operators:
      # /var/log/messages also holds what other programs wrote, which stays on the node.
      - id: kernel_only
        type: filter
        expr: body not matches '^(\\S+|\\S+ +\\d+ [\\d:.]+) \\S+ kernel:'
      - id: read_iso_time
        type: regex_parser
        if: body matches '^\\d{4}-\\S+(Z|[+-]\\d\\d:\\d\\d) '
        regex: '^(?P<time>\S+)'
        timestamp:
          parse_from: attributes.time
          layout_type: gotime
          layout: "2006-01-02T15:04:05Z07:00"
      - id: read_older_journal_time
        type: regex_parser
        if: body matches '^\\d{4}-\\S+[+-]\\d{4} '
        regex: '^(?P<time>\S+)'
        timestamp:
          parse_from: attributes.time
          layout_type: gotime
          layout: "2006-01-02T15:04:05Z0700"
      - id: read_syslog_time
        type: regex_parser
        if: body matches '^[A-Z][a-z]{2} '
        regex: '^(?P<time>\w{3} +\d+ [\d:.]+)'
        timestamp:
          parse_from: attributes.time
          layout_type: gotime
          layout: "Jan _2 15:04:05"
          location: ${env:FLOPLEDGER_TZ:-Local}
      - id: forget_time
        type: remove
        if: attributes.time != nil
        field: attributes.time

processors:
  # The exporter's own Hostname label can be the name of its pod.
  resource/node:
    attributes:
      - key: host.name
        value: ${env:FLOPLEDGER_NODE}
        action: upsert

exporters:
  otlp_http: &service
    endpoint: ${env:FLOPLEDGER_ENDPOINT:-http://localhost:4318}
    headers:
      Authorization: Bearer ${env:FLOPLEDGER_WRITE_TOKEN:-none}
    timeout: 60s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0
    sending_queue:
      storage: file_storage
      # A full queue pauses the reading of files, which keep what is not yet sent.
      block_on_overflow: true
      num_consumers: 2
      sizer: bytes
      queue_size: ${env:FLOPLEDGER_QUEUE_BYTES:-1073741824}
      batch:
        flush_timeout: 1s
        min_size: 2097152
        max_size: 33554432
  # A queue of their own, so that a backlog of collectives does not hold up steps.
  otlp_http/collectives: *service

service:
  extensions: [file_storage]
  pipelines:
    metrics:
      receivers: [prometheus/dcgm]
      processors: [resource/node]
      exporters: [otlp_http]
    logs:
      receivers: [file_log/trainer, file_log/kernel]
      processors: [resource/node]
      exporters: [otlp_http]
    logs/collectives:
      receivers: [file_log/inspector]
      processors: [resource/node]
      exporters: [otlp_http/collectives]
