"""ResNet-50 from `transformers`."""

import torch
from transformers import AutoModelForImageClassification


def build(batch_size=2):
    """Fine-tuning."""
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(batch_size, 3, 224, 224), torch.randint(1000, (batch_size,))
    return model.train(), {"pixel_values": images, "labels": labels}, None, None


def frozen(batch_size=2):
    """For quantity=input_gradient."""
    model, *rest = build(batch_size)
    return model.eval().requires_grad_(False), *rest
