"""A training script for the card, with a flag for each way to lose time."""

import argparse
import io
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import simulated.backend  # noqa: F401


class Rows(Dataset):
    """Fetching a batch takes the host `seconds`."""

    def __init__(self, seconds, shape, ahead):
        """With `ahead`, it is as if a worker made up to so many batches beforehand."""
        self.seconds, self.rows, self.ahead = seconds, torch.randn(64, *shape), ahead
        self.ready = 0.0

    def __len__(self):
        return 640

    def __getitems__(self, indices):
        now = time.perf_counter()
        self.ready = max(self.ready, now - self.ahead * self.seconds) + self.seconds
        time.sleep(self.ready - now)  # load
        return [self.rows[index % 64] for index in indices]


def parts(args):
    """The model and its loader."""
    if args.convolve:
        shape = (8, 32, 32)
        model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Flatten())
    else:
        shape, width = (args.width,), args.width
        model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    return model, DataLoader(
        Rows(args.load, shape, args.ahead), args.batch_size, pin_memory=args.pin
    )


def read_arguments(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--load", type=float, default=0, help="seconds to fetch a batch")
    parser.add_argument("--ahead", type=int, default=0)
    parser.add_argument("--augment", type=float, default=0, help="seconds before it is moved")
    parser.add_argument("--hold", type=int, default=0, help="megabytes on the card")
    parser.add_argument("--save-every", type=int, default=0)
    parser.add_argument("--log", type=float, default=0, help="seconds in each step that reads")
    parser.add_argument("--log-every", type=int, default=1, help="the steps that read and log")
    parser.add_argument("--read", choices=["item", "cpu", "test", "mask"])
    for switch in ("pin", "convolve", "amp"):
        parser.add_argument(f"--{switch}", action="store_true")
    return parser.parse_args(words)


def steps(args):
    """Yields after each."""
    torch.manual_seed(0)
    model, loader = parts(args)
    model.to("sim")
    model.held = torch.empty(args.hold << 18, device="sim")
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.01), 0
    scaler = torch.amp.GradScaler("sim", enabled=args.amp)
    for _ in range(30):
        for batch in loader:
            batch = batch.to("sim", non_blocking=args.pin)  # upload
            time.sleep(args.augment)  # augment
            with torch.autocast("sim", torch.float16, enabled=args.amp):
                loss = model(batch).float().square().mean()  # model
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if step % args.log_every:
                pass
            elif args.read == "item":
                loss.item()  # item
            elif args.read == "cpu":
                loss.detach().cpu()  # cpu
            elif args.read == "test":
                assert loss < 1e9  # test
            elif args.read == "mask":
                batch[batch > 0]  # mask
            if step % args.log_every == 0:
                time.sleep(args.log)  # log
            step += 1
            if args.save_every and step % args.save_every == 0:
                torch.save(model.state_dict(), SlowDisk())  # save
            yield


class SlowDisk(io.BytesIO):
    def write(self, data):
        time.sleep(len(data) / 5e6)
        return super().write(data)


if __name__ == "__main__":
    for _ in steps(read_arguments()):
        pass
