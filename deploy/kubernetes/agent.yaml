# The agent, which only reads. It needs the secret flopledger-tokens: see docs/kubernetes.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flopledger-agent
  namespace: flopledger
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flopledger-agent
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, mpijobs], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flopledger-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flopledger-agent}
subjects:
  - {kind: ServiceAccount, name: flopledger-agent, namespace: flopledger}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: flopledger-agent
  namespace: flopledger
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flopledger-agent
  namespace: flopledger
spec:
  # One process holds the state folder.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: flopledger-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flopledger-agent
    spec:
      serviceAccountName: flopledger-agent
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: flopledger:0.1.0
          args: [agent, --kubernetes]
          env:
            - {name: FLOPLEDGER_ENDPOINT, value: "http://flopledger:4318"}
            - {name: FLOPLEDGER_STATE_DIR, value: /var/lib/flopledger/agent}
            - name: FLOPLEDGER_WRITE_TOKEN
              valueFrom: {secretKeyRef: {name: flopledger-tokens, key: write}}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/flopledger}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: flopledger-agent}}
        - {name: tmp, emptyDir: {}}
