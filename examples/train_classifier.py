"""Trains a small classifier to tell which way the stripes of a noisy image run.

The losses are the same with and without --bus, which adds the one line.
"""

import argparse
import math

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import tensorbus.torch

SIDE = 32
DIRECTIONS = 4


class Stripes(Dataset[tuple[torch.Tensor, int]]):
    def __len__(self) -> int:
        return 2048

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % DIRECTIONS
        angle = math.pi * label / DIRECTIONS
        steps = torch.arange(SIDE)
        stripes = torch.sin(index + steps[:, None] * math.cos(angle) + steps * math.sin(angle))
        return stripes + torch.randn(3, SIDE, SIDE), label


def train(epochs: int) -> None:
    torch.manual_seed(0)
    loader = DataLoader(Stripes(), batch_size=64, shuffle=True, num_workers=2)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, DIRECTIONS),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches_on_bus = 0
    for epoch in range(epochs):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            batches_on_bus += tensorbus.storage_id(images) is not None
        print(f"epoch {epoch}: loss {total / len(loader)}")
    print(f"{batches_on_bus} of {epochs * len(loader)} batches came over the bus")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bus", action="store_true", help="send the batches through tensorbus")
    if parser.parse_args().bus:
        tensorbus.torch.install()
    train(epochs=3)
