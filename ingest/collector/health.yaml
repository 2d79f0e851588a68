# Add after node.yaml for a port that a container's health check can ask.

extensions:
  health_check:
    endpoint: ${env:FLOPLEDGER_HEALTH_ADDRESS:-localhost:13133}
    # An empty configuration, so that `validate --config URL` can be the check in an image that
    # holds no other program.
    response_body:
      healthy: "{}"

service:
  extensions: [file_storage, health_check]
