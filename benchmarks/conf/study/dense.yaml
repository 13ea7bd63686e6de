name: dense
question: What do all the samples' gradients cost on unchanged real models?
grids:
  - workload: [gpt2, llama, llama_lora, bert_classifier, t5, vit,
      resnet_frozen_statistics, torch_transformer, lstm, unet]
    quantity: per_sample
    method: [auto, loop, vmap]
  - workload: [gpt2, llama, llama_lora, bert_classifier, t5, vit, torch_transformer]
    quantity: per_sample
    method: vmap_math
  - workload: &images [vit, resnet_frozen_statistics, unet]
    quantity: per_sample
    method: [auto, loop, vmap]
    layout: channels_last
  - {workload: *images, quantity: gradient, method: backward, layout: channels_last}
