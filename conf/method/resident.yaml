target: gradclock.methods.training:Trainer
quantities: [step, epoch]
order: 20
options: {resident: true}
usage: |
  batches = [(x.to(device), y.to(device)) for x, y in loader]  # once
  for inputs, targets in batches:
      ...  # train on them
