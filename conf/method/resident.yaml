target: gradclock.methods.training:Trainer
quantities: [step, epoch]
order: 20
options: {resident: true}
usage: |
  batches = [{arrange} for {item} in loader]  # once
  for inputs, targets in batches:
      loss = {loss}
      loss.backward()
      optimizer.step()
      optimizer.zero_grad()
