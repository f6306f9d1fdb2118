# MLflow and its database, at http://mlflow:5000 for Ray's pods alone. Replace every CHANGE-ME, then:
#
#   kubectl create secret generic mlflow-database --from-literal=password="$(openssl rand -hex 24)"
#   kubectl apply -f cluster/mlflow/kubernetes.yaml
#   kubectl port-forward service/mlflow 5000
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: mlflow}
spec:
  serviceName: mlflow
  replicas: 1
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      containers:
        - name: database
          image: postgres:17
          args: [-c, listen_addresses=127.0.0.1]
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - name: POSTGRES_PASSWORD
              valueFrom: &password
                secretKeyRef: {name: mlflow-database, key: password}
          volumeMounts:
            - {name: runs, mountPath: /var/lib/postgresql/data, subPath: data}
        - name: mlflow
          image: CHANGE-ME/bmc-mlflow:0.1.0 # built from cluster/mlflow/Dockerfile
          env:
            - {name: PGHOST, value: 127.0.0.1}
            - {name: PGUSER, value: mlflow}
            - {name: PGPASSWORD, valueFrom: *password}
            - {name: ARTIFACTS, value: "s3://CHANGE-ME/mlflow"}
            - {name: HOST, value: 0.0.0.0}
            - {name: MLFLOW_SERVER_ALLOWED_HOSTS, value: "mlflow:5000,localhost:*,127.0.0.1:*"}
          envFrom:
            - secretRef: {name: bmc-credentials, optional: true}
          ports:
            - containerPort: 5000
          readinessProbe:
            tcpSocket: {port: 5000}
      enableServiceLinks: false # they would set MLFLOW_PORT to a URL
  volumeClaimTemplates:
    - metadata: {name: runs}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec:
  type: ClusterIP
  selector: {app: mlflow}
  ports:
    - port: 5000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mlflow}
spec:
  podSelector:
    matchLabels: {app: mlflow}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
      ports:
        - port: 5000
