# Add after node.yaml where the folders are on the node's own disk, so that every file is this
# node's, whatever its name. Kubernetes needs it: a pod's host name is not its node's.

receivers:
  file_log/inspector:
    include:
      - ${env:FLOPLEDGER_TRACE_DIR:-/var/log/flopledger}/**/*-pid*.log
  file_log/trainer:
    include:
      - ${env:FLOPLEDGER_LOG_DIR:-/var/log/flopledger}/**/*.{out,err,log}
    exclude:
      - ${env:FLOPLEDGER_LOG_DIR:-/var/log/flopledger}/**/*-pid*.log
