target: gradclock.methods.peers:opacus
quantities: [per_sample, per_sample_norm]
order: 61
options: {mode: expanded}
requires: opacus
usage: |
  wrapped = opacus.grad_sample.GradSampleModuleExpandedWeights(model)
  loss_fn(wrapped(inputs), targets).backward()  # fills each parameter's .grad_sample
