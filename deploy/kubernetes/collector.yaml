# A collector on every GPU node. Training pods write to the node's /var/log/flopledger.

# Reaches only the exporter on the caller's own node: the collector files every sample under its
# node's name. The namespace and label are those of NVIDIA's GPU Operator.
apiVersion: v1
kind: Service
metadata:
  name: flopledger-dcgm-exporter
  namespace: gpu-operator
spec:
  internalTrafficPolicy: Local
  selector:
    app: nvidia-dcgm-exporter
  ports:
    - {name: metrics, port: 9400}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: flopledger-collector
  namespace: flopledger
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: flopledger-collector
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flopledger-collector
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        nvidia.com/gpu.present: "true"
      # A tainted or drained node is the one whose telemetry matters most.
      tolerations:
        - operator: Exists
      # Root, to read the kernel log and every user's files.
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: set-up
          image: flopledger:0.1.0
          command:
            - sh
            - -ec
            - |
              cp "$(flopledger env --collector-dir)"/*.yaml /etc/flopledger
              chmod 1777 /var/log/flopledger
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [FOWNER]}
          volumeMounts:
            - {name: config, mountPath: /etc/flopledger}
            - {name: job-files, mountPath: /var/log/flopledger}
      containers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          args:
            - --feature-gates=stanza.synchronousLogEmitter
            - --config=/etc/flopledger/node.yaml
            - --config=/etc/flopledger/local-disk.yaml
            - --config=/etc/flopledger/health.yaml
          env:
            - name: FLOPLEDGER_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: FLOPLEDGER_WRITE_TOKEN
              valueFrom: {secretKeyRef: {name: flopledger-tokens, key: write}}
            - {name: FLOPLEDGER_ENDPOINT, value: "http://flopledger:4318"}
            - {name: FLOPLEDGER_DCGM_EXPORTER, value: "flopledger-dcgm-exporter.gpu-operator:9400"}
            - {name: FLOPLEDGER_KERNEL_LOG, value: /host/log/kern.log}
            - {name: FLOPLEDGER_HEALTH_ADDRESS, value: ":13133"}
            - {name: GOMEMLIMIT, value: 600MiB}
          ports:
            - {name: health, containerPort: 13133}
          livenessProbe:
            httpGet: {path: /, port: health}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /, port: health}
          resources:
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [DAC_READ_SEARCH]}
          volumeMounts:
            - {name: config, mountPath: /etc/flopledger, readOnly: true}
            - {name: job-files, mountPath: /var/log/flopledger, readOnly: true}
            - {name: host-logs, mountPath: /host/log, readOnly: true}
            - {name: state, mountPath: /var/lib/flopledger-collector}
        - name: trimmer
          image: flopledger:0.1.0
          command: [python, -m, flopledger.ingest.collector.trim_traces]
          args: [/var/log/flopledger, --every-s=30]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}
          volumeMounts:
            - {name: job-files, mountPath: /var/log/flopledger}
      volumes:
        - {name: config, emptyDir: {}}
        - {name: job-files, hostPath: {path: /var/log/flopledger, type: DirectoryOrCreate}}
        - {name: host-logs, hostPath: {path: /var/log, type: Directory}}
        # The queue must outlive the pod.
        - {name: state, hostPath: {path: /var/lib/flopledger-collector, type: DirectoryOrCreate}}
