target: gradclock.sweeps.models.mlp:regression
