# Ray's cluster launcher, for machines that you reach with ssh and that have Docker and NVIDIA's
# container runtime:
#   ray up deploy/ray-cluster.yaml
#   ray rsync-up deploy/ray-cluster.yaml identity.pem /home/opledger/identity.pem
# The key is not under file_mounts, because Ray copies those to every worker.
cluster_name: opledger
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
min_workers: 2
max_workers: 2

docker:
  image: registry.example.com/opledger:latest
  container_name: opledger
  pull_before_run: true
  run_options: [--ulimit nofile=65536:65536, --ulimit memlock=-1]
  head_run_options: [--env OPLEDGER_IDENTITY=/home/opledger/identity.pem]

# The image has everything.
setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
