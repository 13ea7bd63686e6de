target: gradclock.methods.training:Trainer
quantities: [step, epoch]
order: 10
usage: |
  for {item} in loader:
      inputs, targets = {arrange}
      loss = {loss}
      loss.backward()
      optimizer.step()
      optimizer.zero_grad()
