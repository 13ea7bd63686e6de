target: gradclock.methods.peers:opacus
quantities: [per_sample, per_sample_norm]
order: 61
options: {mode: expanded}
requires: opacus
