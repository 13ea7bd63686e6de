target: gradclock.methods.loop:loop
targets: {jacobian: gradclock.methods.jacobian:Loop}
quantities: [per_sample, per_sample_norm, clipped_sum, jacobian]
order: 10
