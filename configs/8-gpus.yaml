# accelerate launch --config_file configs/8-gpus.yaml -m diffpost train DATA -o RUN --preset sde-512
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
machine_rank: 0
gpu_ids: all
mixed_precision: "no"  # diffpost's own `precision` setting decides, so that a run records it
rdzv_backend: static
same_network: true
use_cpu: false
