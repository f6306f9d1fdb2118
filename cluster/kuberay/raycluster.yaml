# A standing cluster for `bmc submit`, whose GPU workers scale from zero. Replace every CHANGE-ME, then:
#
#   kubectl apply -f cluster/kuberay/raycluster.yaml
#   kubectl port-forward service/bmc-head-svc 8265 &
#   export RAY_AUTH_TOKEN=$(kubectl get secret bmc -o jsonpath='{.data.auth_token}' | base64 -d)
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: bmc}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0", num-gpus: "0"} # the head takes no work of the stages
    template:
      spec:
        containers:
          - name: ray
            image: &image CHANGE-ME/bmc-platform:0.1.0 # built from cluster/Dockerfile
            env:
              - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"} # cluster/mlflow/kubernetes.yaml
            envFrom: &credentials
              - secretRef: {name: bmc-credentials, optional: true}
            resources:
              limits: {cpu: "4", memory: 32Gi}
  workerGroupSpecs:
    - groupName: l40s
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        resources: '"{\"accelerator_type:L40S\": 1}"'
      template:
        spec:
          # Your pool of L40S nodes, spot or on demand.
          nodeSelector: {node.kubernetes.io/instance-type: CHANGE-ME}
          tolerations: &tolerations
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: *image
              envFrom: *credentials
              resources:
                limits: {cpu: "14", memory: 110Gi, nvidia.com/gpu: "1"}
    - groupName: h100
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        resources: '"{\"accelerator_type:H100\": 1}"'
      template:
        spec:
          # Your pool of H100 nodes, spot or on demand.
          nodeSelector: {node.kubernetes.io/instance-type: CHANGE-ME}
          tolerations: *tolerations
          containers:
            - name: ray
              image: *image
              envFrom: *credentials
              resources:
                limits: {cpu: "180", memory: 1700Gi, nvidia.com/gpu: "8"}
    - groupName: cpu # for stages with `gpus: 0`
      replicas: 0
      minReplicas: 0
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: *image
              envFrom: *credentials
              resources:
                limits: {cpu: "4", memory: 16Gi}
