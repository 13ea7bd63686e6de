target: gradclock.sweeps.models.mlp:wide_mlp
