target: gradclock.methods.verified:auto
quantities: [per_sample, per_sample_norm, clipped_sum]
order: 45
listed: false
checks_itself: true
