target: overhead.py:lora_with_a_loss_fn
