target: gradclock.workloads.models.mlp:regression
