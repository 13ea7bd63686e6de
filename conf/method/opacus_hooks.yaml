target: gradclock.methods.peers:opacus
quantities: [per_sample, per_sample_norm]
order: 60
options: {mode: hooks}
requires: opacus
usage: |
  wrapped = opacus.grad_sample.GradSampleModule(model)
  loss_fn(wrapped(inputs), targets).backward()  # fills each parameter's .grad_sample
