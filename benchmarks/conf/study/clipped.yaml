name: clipped
question: What does a clipped sum cost on unchanged real models?
grids:
  - workload: [gpt2, llama, llama_lora, bert_classifier, t5, vit,
      resnet_frozen_statistics, torch_transformer, lstm, unet]
    quantity: clipped_sum
    method: [auto, vmap, opacus_ghost, opacus_hooks]
  # The help that layerwise gives itself, and the peers' own better settings.
  - workload: [gpt2, llama, llama_lora, bert_classifier, t5, vit, torch_transformer]
    quantity: clipped_sum
    method: vmap_math
  - workload: &images [vit, resnet_frozen_statistics, unet]
    quantity: clipped_sum
    method: [auto, vmap, opacus_ghost, opacus_hooks]
    layout: channels_last
  - {workload: *images, quantity: gradient, method: backward, layout: channels_last}
