target: gradclock.sweeps.models.transformer:transformer
