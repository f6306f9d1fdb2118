# One job on a cluster of its own, which is deleted afterwards. Replace every CHANGE-ME, then:
#
#   kubectl create secret generic bmc-credentials --from-env-file=credentials.env
#   kubectl apply -f cluster/kuberay/rayjob.yaml
#
# Credentials belong in that secret. Ray lists whatever is in runtimeEnvYAML.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: bmc-quickstart}
spec:
  entrypoint: python -m bmc_platform run quickstart --out s3://CHANGE-ME/runs/quickstart
  backoffLimit: 2 # a new attempt resumes from what is stored
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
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
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                envFrom: *credentials
                resources:
                  limits: {cpu: "14", memory: 110Gi, nvidia.com/gpu: "1"}
