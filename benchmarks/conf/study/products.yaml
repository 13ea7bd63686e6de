name: products
question: Whose Hessian-vector products are fastest?
grids:
  - &eager
    workload: [wide_mlp, cnn, transformer]
    quantity: hvp
    method: [double_backward, forward_over_reverse, reverse_over_forward, repeated, functional_hvp, curvlinops]
  - <<: *eager
    method: [double_backward_compiled, functional_hvp_compiled, curvlinops_compiled, curvlinops_torch_compile]
