name: plain_norms
question: With LayerNorm written out, which makes its result right, how fast is curvlinops?
grids:
  - workload: transformer
    quantity: hvp
    method: [double_backward, curvlinops_plain, double_backward_compiled, curvlinops_plain_compiled]
