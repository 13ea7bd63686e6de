name: jacobians
question: Does auto choose the fastest way to a Jacobian?
grids:
  - workload: field
    method: [loop, jacrev, jacfwd, auto]
    batch_size: [8, 128]
    args: {shape: [2 to 200, 8 to 48, 48 to 48, 48 to 8, 200 to 2], width: 192}
