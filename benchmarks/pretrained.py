"""Two pretrained models at full size, on text with no padding. They come from Hugging Face."""

from typing import Any

import torch
import transformers
from full_size import words


def distilgpt2(batch_size: int = 4) -> tuple[Any, ...]:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.config.use_cache = False
    inputs = words(model, batch_size)
    return model.train(), inputs | {"labels": inputs["input_ids"].clone()}, None, None


def minilm(batch_size: int = 8) -> tuple[Any, ...]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    labels = torch.randint(2, (batch_size,))
    return model.train(), words(model, batch_size) | {"labels": labels}, None, None
