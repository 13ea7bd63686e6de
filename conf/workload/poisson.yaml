target: gradclock.sweeps.models.fields:poisson
