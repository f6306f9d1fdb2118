# A trained model behind an OpenAI-compatible API. Replace every CHANGE-ME, then:
#
#   kubectl create secret generic bmc-serving --from-literal=BMC_API_KEY="$(openssl rand -hex 24)"
#   kubectl apply -f cluster/kuberay/rayservice.yaml
#   kubectl port-forward service/bmc-model-serve-svc 8000
#
# Requests need that key as a bearer token. Other pods can reach the API, and the internet cannot.
apiVersion: ray.io/v1
kind: RayService
metadata: {name: bmc-model}
spec:
  serveConfigV2: |
    applications:
      - name: model
        route_prefix: /
        import_path: bmc_platform.serving.app:build_app
        args:
          model: s3://CHANGE-ME/runs/quickstart
          gpus: 1
          min_workers: 1
          workers: 4
  rayClusterConfig:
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
              envFrom: &credentials
                - secretRef: {name: bmc-serving}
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
