name: real
question: What do clipped sums and dense gradients cost on unchanged real models?
compare_by: [workload]
grids:
  - workload: &all [gpt2, llama, llama_lora, bert_classifier, t5, vit, resnet_frozen_statistics, torch_transformer, lstm, unet]
    quantity: clipped_sum
    method: [auto, opacus_ghost, opacus_hooks]
  - {workload: *all, quantity: per_sample, method: [auto, loop, vmap]}
  # The help that layerwise gives itself, and the peers' own better settings.
  - {workload: [vit, torch_transformer], quantity: per_sample, method: vmap_math}
  - workload: &images [vit, resnet_frozen_statistics, unet]
    quantity: clipped_sum
    method: [opacus_ghost, opacus_hooks]
    layout: channels_last
  - {workload: *images, quantity: per_sample, method: [loop, vmap], layout: channels_last}
  - {workload: *images, quantity: gradient, method: backward, layout: channels_last}
