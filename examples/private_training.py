"""DP-SGD on unchanged distilgpt2. Needs `transformers` and `opacus`.

gradclock only clips. The sampling, the noise and the accounting are Opacus's, and gradclock makes
no claim of privacy. Eight sentences are far too few to learn from privately.
"""

import argparse

import torch
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradclock

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The clock waits for the device before it stops.",
    "Check first, and time afterwards.",
    "Cases take turns, in short blocks.",
    "A ratio without an interval says little.",
    "Each sample has a gradient of its own.",
    "Padding counts for nothing.",
    "A peer gets its best settings.",
    "The files are the record.",
]
RATE, MAX_NORM, DELTA = 0.5, 1.0, 1e-5


def train(model, data, steps, noise, method="auto"):
    """Yields the samples' losses and Opacus's epsilon, after each step."""
    count, accountant = len(data["labels"]), RDPAccountant()
    clip = gradclock.clipped_sum(model, None, MAX_NORM, method)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.01 / (RATE * count)),
        noise_multiplier=noise,
        max_grad_norm=MAX_NORM,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    for rows in UniformWithReplacementSampler(num_samples=count, sample_rate=RATE, steps=steps):
        total = clip({name: tensor[rows] for name, tensor in data.items()})  # there may be none
        for name, weight in model.named_parameters():
            weight.summed_grad = total[name]
        optimizer.add_noise()
        optimizer.original_optimizer.step()
        accountant.step(noise_multiplier=noise, sample_rate=RATE)
        yield total.losses, accountant.get_epsilon(DELTA)


def load():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    data = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    return AutoModelForCausalLM.from_pretrained(NAME).train(), data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--noise", type=float, default=1.0, help="in multiples of the bound")
    for losses, epsilon in train(*load(), **vars(parser.parse_args())):
        print(f"{len(losses)} samples, epsilon {epsilon:.2f} at delta {DELTA}")
