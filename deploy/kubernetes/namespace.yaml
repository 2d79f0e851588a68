apiVersion: v1
kind: Namespace
metadata:
  name: flopledger
  labels:
    # The collector mounts folders of its node.
    pod-security.kubernetes.io/enforce: privileged
