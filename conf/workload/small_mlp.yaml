target: gradclock.sweeps.models.mlp:small_mlp
