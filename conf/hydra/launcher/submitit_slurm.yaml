# Merged over the plugin's defaults. Override as hydra.launcher.partition=NAME.
name: gradclock
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 32
timeout_min: 120
