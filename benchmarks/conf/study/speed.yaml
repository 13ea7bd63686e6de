name: speed
question: Whose per-sample gradients are fastest?
grids:
  - workload: [small_mlp, wide_mlp, cnn, transformer]
    quantity: per_sample
    method: [vmap, opacus_hooks, opacus_expanded, backpack, auto]
  # The help that layerwise gives itself, and the peers' own better settings.
  - workload: cnn
    quantity: per_sample
    method: [vmap, opacus_hooks, opacus_expanded, backpack, backpack_save_memory, auto]
    layout: [as_built, channels_last]
  - {workload: cnn, quantity: gradient, method: backward, layout: channels_last}
  - {workload: transformer, quantity: per_sample, method: vmap_math}
  - workload: [small_mlp, wide_mlp, cnn, transformer]
    quantity: per_sample
    method: [layerwise_compiled, vmap_compiled, floor]
    eager: null
  - {workload: cnn, quantity: per_sample, method: vmap_compiled, layout: channels_last, eager: null}
  - {workload: transformer, quantity: per_sample, method: vmap_math_compiled, eager: null}
  - {workload: [small_mlp, wide_mlp], quantity: per_sample, method: jax, eager: null}
  - workload: [small_mlp, wide_mlp, cnn, transformer]
    quantity: per_sample
    device: cuda
    method: [layerwise_graph, layerwise_compiled_graph, vmap_graph, vmap_compiled_graph]
    eager: null
