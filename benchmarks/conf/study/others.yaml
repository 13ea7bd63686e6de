name: others
question: Does the lead hold on other models of the same kinds?
grids:
  - workload: [deep_mlp, strided_cnn, long_transformer]
    quantity: per_sample
    method: [vmap, opacus_hooks, opacus_expanded, backpack, auto]
  # The help that layerwise gives itself, and the peers' own better settings.
  - workload: strided_cnn
    quantity: per_sample
    method: [vmap, opacus_hooks, opacus_expanded, backpack, backpack_save_memory, auto]
    layout: [as_built, channels_last]
  - {workload: strided_cnn, quantity: gradient, method: backward, layout: channels_last}
  - {workload: long_transformer, quantity: per_sample, method: vmap_math}
