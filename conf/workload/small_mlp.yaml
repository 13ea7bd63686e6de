target: gradclock.workloads.models.mlp:small_mlp
