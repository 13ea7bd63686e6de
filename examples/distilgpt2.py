"""distilgpt2 on a padded batch. Needs `transformers`."""

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The clock waits for the device before it stops.",
    "Check first.",
    "Take turns, in short blocks.",
]


def build(batch_size=2):
    """Fine-tuning as usual: the model computes its own loss."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [TEXTS[i % len(TEXTS)] for i in range(batch_size)]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    model = AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)
    return model.train(), inputs, None, None


def frozen(batch_size=2):
    """For quantity=input_gradient. Token ids have no gradient, so their embeddings go in."""
    model, inputs, _, _ = build(batch_size)
    model.eval().requires_grad_(False)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    return model, inputs, None, None
