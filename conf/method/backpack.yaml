target: gradclock.methods.peers:backpack
quantities: [per_sample, per_sample_norm]
order: 62
requires: backpack
usage: |
  backpack.extend(model)
  with backpack.backpack(backpack.extensions.BatchGrad()):
      {loss}.backward()  # fills each parameter's .grad_batch
