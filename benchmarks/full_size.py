"""GPT-2 and BERT-base, for a GPU. Random weights take the same time, and need no download."""

from typing import Any

import torch
import transformers


def words(model: Any, batch_size: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(model.config.vocab_size, (batch_size, 128))}


def gpt2_base(batch_size: int = 32) -> tuple[Any, ...]:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    inputs = words(model, batch_size)
    return model, inputs | {"labels": inputs["input_ids"].clone()}, None, None


def bert_base(batch_size: int = 64) -> tuple[Any, ...]:
    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    labels = torch.randint(2, (batch_size,))
    return model, words(model, batch_size) | {"labels": labels}, None, None
