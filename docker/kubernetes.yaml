# fitd token add NAME --role train --tokens tokens
# kubectl create secret generic fitd --from-file tokens
# kubectl apply --filename docker/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fitd
spec:
  replicas: 1 # A server has its own jobs and files, so two would not share the work.
  serviceName: fitd
  selector:
    matchLabels: {app: fitd}
  template:
    metadata:
      labels: {app: fitd}
    spec:
      enableServiceLinks: false # They would set FITD_ variables.
      terminationGracePeriodSeconds: 20
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: fitd
          image: fitd # Your registry's. For a GPU, also ask for nvidia.com/gpu below.
          args: [--tokens, /etc/fitd/tokens, --log-format, json, --metrics-listen, "0.0.0.0:9090"]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          resources: # The server takes its cores and memory from these limits.
            limits: {cpu: "4", memory: 8Gi}
          # These cannot speak TLS. With it, use: exec: {command: [fitctl, health]}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 20, timeoutSeconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tokens, mountPath: /etc/fitd, readOnly: true}
      volumes:
        - name: tokens
          secret: {secretName: fitd, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: fitd
spec:
  selector: {app: fitd}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
