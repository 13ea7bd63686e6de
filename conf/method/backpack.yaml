target: gradclock.methods.peers:backpack
quantities: [per_sample, per_sample_norm]
order: 62
requires: backpack
