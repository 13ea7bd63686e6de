target: gradclock.workloads.models.fields:poisson
