target: gradclock.workloads.models.mlp:wide_mlp
