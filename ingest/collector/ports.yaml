# Adds InfiniBand and RoCE port counters, from this node's node-exporter, to node.yaml.
#
#   otelcol-contrib ... --config node.yaml --config ports.yaml

receivers:
  prometheus/ports:
    config:
      scrape_configs:
        - job_name: node-exporter
          scrape_interval: ${env:FLOPLEDGER_PORT_SCRAPE_INTERVAL:-60s}
          params:
            "collect[]": [infiniband]
          static_configs:
            - targets: ["${env:FLOPLEDGER_NODE_EXPORTER:-localhost:9100}"]
          metric_relabel_configs:
            - source_labels: [__name__]
              regex: node_infiniband_.+
              action: keep

service:
  pipelines:
    metrics/ports:
      receivers: [prometheus/ports]
      processors: [resource/node]
      exporters: [otlp_http]
