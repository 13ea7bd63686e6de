name: full_size
question: What does a clipped sum cost on GPT-2 and BERT-base?
grids:
  - workload: [gpt2_base, bert_base]
    quantity: clipped_sum
    method: [auto, opacus_ghost, opacus_hooks]
