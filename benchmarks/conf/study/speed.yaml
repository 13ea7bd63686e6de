name: speed
question: Whose per-sample gradients are fastest?
grids:
  - workload: [small_mlp, wide_mlp, cnn, transformer]
    quantity: per_sample
    method: [vmap, opacus_hooks, opacus_expanded, backpack, auto, layerwise_compiled, vmap_compiled, floor]
  - workload: [small_mlp, wide_mlp]
    quantity: per_sample
    method: jax
  - workload: [small_mlp, wide_mlp, cnn, transformer]
    quantity: per_sample
    device: cuda
    method: [layerwise_graph, layerwise_compiled_graph, vmap_graph, vmap_compiled_graph]
