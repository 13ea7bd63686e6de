target: gradclock.methods.loop:loop
quantities: [per_sample, per_sample_norm, clipped_sum]
order: 10
