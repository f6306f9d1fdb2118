# A CPU head, and GPU workers that scale from zero. Replace every CHANGE-ME, then:
#
#   ray up cluster/gcp.yaml           # copies your Ray token to the nodes, making one if you have none
#   ray dashboard cluster/gcp.yaml    # an SSH tunnel to http://localhost:8265
#
# No firewall rule is added: the default network admits SSH and the project's own machines.
cluster_name: bmc
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: CHANGE-ME
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false # a stopped node's disk is still billed

auth:
  ssh_user: ubuntu

docker:
  image: CHANGE-ME/bmc-platform:0.1.0 # built from cluster/Dockerfile
  container_name: bmc
  run_options: [--ulimit nofile=65536:65536]
  head_run_options: [--env MLFLOW_TRACKING_URI=http://CHANGE-ME:5000] # see cluster/mlflow

head_node_type: head
available_node_types:
  head:
    # The head runs each job's driver, and takes no work of the stages.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 500
            # An image with Docker and NVIDIA's driver, such as a Deep Learning VM base image.
            sourceImage: &image projects/deeplearning-platform-release/global/images/family/CHANGE-ME

  cpu: # for stages with `gpus: 0`
    min_workers: 0
    max_workers: 1
    resources: {CPU: 4}
    node_config:
      machineType: n2-standard-4
      disks: *disk
      serviceAccounts: &account
        - email: CHANGE-ME@CHANGE-ME.iam.gserviceaccount.com # may read and write your bucket
          scopes: [https://www.googleapis.com/auth/cloud-platform]

  a100_spot:
    min_workers: 0
    max_workers: 4
    priority: 1 # tried before the same node on demand
    resources: &a100 {CPU: 12, GPU: 1, "accelerator_type:A100": 1}
    node_config:
      machineType: a2-ultragpu-1g
      disks: *disk
      scheduling: &spot {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}
      metadata: &driver
        items: [{key: install-nvidia-driver, value: "True"}]
      serviceAccounts: *account

  a100:
    min_workers: 0
    max_workers: 2
    resources: *a100
    node_config:
      machineType: a2-ultragpu-1g
      disks: *disk
      scheduling: {onHostMaintenance: TERMINATE}
      metadata: *driver
      serviceAccounts: *account

  h100_spot:
    min_workers: 0
    max_workers: 5
    resources: {CPU: 208, GPU: 8, "accelerator_type:H100": 1}
    node_config:
      machineType: a3-highgpu-8g
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams: {diskSizeGb: 2000, sourceImage: *image}
      scheduling: *spot
      metadata: *driver
      serviceAccounts: *account

# The image has everything. Left out, these would install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
