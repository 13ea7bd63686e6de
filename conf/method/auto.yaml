target: gradclock.methods.verified:auto
targets:
  hvp: gradclock.methods.verified:best_product
  jacobian: gradclock.methods.verified:by_shape
quantities: [per_sample, per_sample_norm, clipped_sum, hvp, jacobian]
order: 45
listed: false
checks_itself: true
