# A CPU head, and GPU workers that scale from zero. Replace every CHANGE-ME, then:
#
#   ray up cluster/aws.yaml           # copies your Ray token to the nodes, making one if you have none
#   ray dashboard cluster/aws.yaml    # an SSH tunnel to http://localhost:8265
#
# Ray's security group admits SSH and the cluster's own nodes, and nothing else.
cluster_name: bmc
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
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
      InstanceType: m7i.2xlarge
      ImageId: &image ami-CHANGE-ME # Ubuntu with Docker and NVIDIA's driver: the Deep Learning Base AMI
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}
      MetadataOptions: &metadata {HttpTokens: required}
      # May use EC2 and your bucket, and has iam:PassRole for the workers' role, which Ray's default lacks.
      IamInstanceProfile: {Name: CHANGE-ME}

  cpu: # for stages with `gpus: 0`
    min_workers: 0
    max_workers: 1
    resources: {CPU: 4}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata
      IamInstanceProfile: &role {Name: CHANGE-ME} # may read and write your bucket

  l40s_spot:
    min_workers: 0
    max_workers: 4
    priority: 1 # tried before the same node on demand
    resources: &l40s {CPU: 16, GPU: 1, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata
      IamInstanceProfile: *role

  l40s:
    min_workers: 0
    max_workers: 2
    resources: *l40s
    node_config:
      InstanceType: g6e.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata
      IamInstanceProfile: *role

  h100_spot:
    min_workers: 0
    max_workers: 5
    resources: {CPU: 192, GPU: 8, "accelerator_type:H100": 1}
    node_config:
      InstanceType: p5.48xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 2000, VolumeType: gp3, Encrypted: true}
      MetadataOptions: *metadata
      IamInstanceProfile: *role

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
