# A cluster on AWS that grows to 8 spot GPU workers and shrinks to none. docs/clusters.md has the commands.
# Replace the image, the AMI (one with Docker and NVIDIA's driver), the subnet and the security group. That group must
# admit its own members, and SSH from you alone: without one, Ray makes a group that admits SSH from anywhere.
# Replace the instance profiles too. Both need the checkpoints' bucket. The head's also needs EC2, and iam:PassRole for
# the workers' role, which the profile that Ray would make for it lacks.
cluster_name: snapsde
max_workers: 8
idle_timeout_minutes: 5
provider:
  type: aws
  region: eu-west-1
  use_internal_ips: true
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: registry.example.org/snapsde:0.1.0
  container_name: snapsde
  run_options: [--user=root, --env=RAY_AUTH_TOKEN_PATH=/etc/snapsde/token, --env=RAY_JOB_STOP_WAIT_TIME_S=15]
  head_run_options: [--volume=/home/ubuntu/runs:/runs]
  # Ray selects NVIDIA's runtime, which shows no GPU to an image that does not ask for one.
  worker_run_options: [--env=NVIDIA_VISIBLE_DEVICES=all, "--env=NVIDIA_DRIVER_CAPABILITIES=compute,utility"]
file_mounts:
  /etc/snapsde/token: ~/.snapsde/token
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: &machine
      InstanceType: m6i.large
      ImageId: ami-00000000000000000
      SubnetIds: [subnet-00000000000000000]
      SecurityGroupIds: [sg-00000000000000000]
      IamInstanceProfile: {Arn: "arn:aws:iam::000000000000:instance-profile/snapsde-head"}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g5.xlarge
      IamInstanceProfile: {Arn: "arn:aws:iam::000000000000:instance-profile/snapsde-worker"}
      InstanceMarketOptions: {MarketType: spot}
setup_commands: []
head_setup_commands:
  - pip install boto3
worker_setup_commands: []
# These run again at each `ray up`, in a container that holds no other Ray.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
