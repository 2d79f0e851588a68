# The service, with its embedded store. It needs the secret flopledger-tokens: see docs/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: flopledger
  namespace: flopledger
spec:
  selector:
    app.kubernetes.io/name: flopledger
  ports:
    - {name: otlp-grpc, port: 4317, targetPort: otlp-grpc}
    - {name: otlp-http, port: 4318, targetPort: otlp-http}
    - {name: sql, port: 8123, targetPort: sql}
    - {name: dashboard, port: 8501, targetPort: dashboard}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: flopledger
  namespace: flopledger
spec:
  serviceName: flopledger
  # One process owns an embedded store.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: flopledger
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flopledger
    spec:
      automountServiceAccountToken: false
      # Service links would add FLOPLEDGER_PORT and its like to the settings in the environment.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flopledger
          image: flopledger:0.1.0
          args: [serve]
          env:
            - {name: FLOPLEDGER_STORE, value: /var/lib/flopledger/store}
            - {name: FLOPLEDGER_LISTEN, value: 0.0.0.0}
            - name: FLOPLEDGER_WRITE_TOKEN
              valueFrom: {secretKeyRef: {name: flopledger-tokens, key: write}}
            - name: FLOPLEDGER_READ_TOKEN
              valueFrom: {secretKeyRef: {name: flopledger-tokens, key: read}}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
            - {name: sql, containerPort: 8123}
            - {name: dashboard, containerPort: 8501}
          startupProbe:
            httpGet: {path: /healthz, port: otlp-http}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: otlp-http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: otlp-http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/flopledger}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
