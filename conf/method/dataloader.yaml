target: gradclock.methods.training:Trainer
quantities: [step, epoch]
order: 10
usage: |
  for inputs, targets in loader:
      inputs, targets = inputs.to(device), targets.to(device)  # then train on them
