target: gradclock.methods.torch_compile:TorchCompile
quantities: [gradient, input_gradient]
compiles_itself: true
usage: |
  model = torch.compile(model)  # once
  model.zero_grad()
  loss = {loss}
  loss.backward()
