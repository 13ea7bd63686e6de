"""A convolutional classifier, with 3,000 steps in an epoch and a scheduler at each epoch's end."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 8, 3, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.second = nn.Conv2d(8, 16, 3)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(16 * 3 * 3, 10)

    def forward(self, x):
        x = F.relu(self.norm(self.first(x)))
        x = F.max_pool2d(F.relu(self.second(x)), 2)
        return self.head(torch.flatten(self.drop(x), 1))


def train(model, loader, optimizer):
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()


def validate(model, images, labels):
    model.eval()
    with torch.no_grad():
        print((model(images).argmax(1) == labels).float().mean().item())


def main():
    images, labels = torch.randn(48_000, 1, 10, 10), torch.randint(10, (48_000,))
    loader = DataLoader(TensorDataset(images, labels), 16, shuffle=True)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)
    for _ in range(14):
        train(model, loader, optimizer)
        validate(model, images[:256], labels[:256])
        scheduler.step()


if __name__ == "__main__":
    main()
