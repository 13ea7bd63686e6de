target: gradclock.methods.peers:opacus
quantities: [per_sample, per_sample_norm, clipped_sum]
order: 60
options: {mode: hooks}
requires: opacus
