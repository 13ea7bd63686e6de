target: gradclock.methods.torch_compile:TorchCompile
quantities: [gradient, input_gradient]
compiles_itself: true
usage: |
  model.compile()  # once; the same as torch.compile(model), in place
  model.zero_grad()
  loss = {loss}
  loss.backward()
