name: growth
question: Does the clipped sum of ten times the batch cost ten times as much?
compare_by: [workload]
grids:
  - workload: [gpt2, llama, llama_lora, bert_classifier, t5, vit,
      resnet_frozen_statistics, torch_transformer, lstm, unet]
    quantity: clipped_sum
    method: auto
    batch_size: [8, 80]
