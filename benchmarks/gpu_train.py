"""A small image classifier for `gpu_scripts.py`. Run by itself, it prints its seconds a step."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda")
parser.add_argument("--size", type=int, default=128, help="of an image, and of a batch")
parser.add_argument("--load", type=float, default=0, help="seconds to fetch a batch")
parser.add_argument("--epochs", type=int, default=30)
for switch in ("amp", "tf32", "compile"):
    parser.add_argument(f"--{switch}", action="store_true")
args = parser.parse_args()


class Images(Dataset):
    def __init__(self) -> None:
        self.images = torch.randn(4 * args.size, 3, args.size, args.size)

    def __len__(self) -> int:
        return 20 * args.size

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, int]]:
        time.sleep(args.load)
        return [(self.images[index % len(self.images)], index % 8) for index in indices]


torch.manual_seed(0)
torch.set_float32_matmul_precision("high" if args.tf32 else "highest")
layers = [nn.Conv2d(3, 64, 3, padding=1)]
for _ in range(4):
    layers += [nn.BatchNorm2d(64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1)]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(1024, 8))
model.to(args.device)
forward = torch.compile(model) if args.compile else model
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(args.device, enabled=args.amp)
loader, losses = DataLoader(Images(), args.size, shuffle=True), []
for _ in range(args.epochs):
    start = time.perf_counter()
    for images, labels in loader:
        images, labels = images.to(args.device), labels.to(args.device)
        with torch.autocast(args.device, torch.float16, enabled=args.amp):
            loss = nn.functional.cross_entropy(forward(images), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    print((time.perf_counter() - start) / len(loader))
