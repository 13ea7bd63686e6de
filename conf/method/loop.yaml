target: gradclock.methods.loop:loop
quantities: [per_sample, per_sample_norm]
order: 10
