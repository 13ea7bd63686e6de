target: gradclock.workloads.models.transformer:transformer
