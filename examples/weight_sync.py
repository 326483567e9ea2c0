"""A trainer hands its whole state dict to an engine on the same GPU, again and again.

Run `weight_sync.py engine` and `weight_sync.py trainer` side by side, in either order.
"""

import argparse

import torch
from torch import nn

import tensorbus

ROUNDS = 10
STEPS_IN_A_ROUND = 20


def new_model(device: str) -> nn.Module:
    return nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)


def loss_of(model: nn.Module) -> torch.Tensor:
    angles = torch.linspace(-3, 3, 256, device="cuda")[:, None]
    return nn.functional.mse_loss(model(angles), angles.sin())


def train(weights: tensorbus.Channel) -> None:
    torch.manual_seed(0)
    model = new_model("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for number in range(ROUNDS):
        for _ in range(STEPS_IN_A_ROUND):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
        # One message, and one copy on the GPU. So training can go on, and the trainer can exit.
        weights.send({"round": number, "state": model.state_dict()})
        print(f"round {number}: loss {loss_of(model).item():.6f}")


def serve(weights: tensorbus.Channel) -> None:
    model = new_model("meta")
    for update in weights:
        # The model takes the bus's memory as it is. The last round's goes back to the trainer, to be reused.
        model.load_state_dict(update["state"], assign=True)
        print(f"round {update['round']}: loss {loss_of(model).item():.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["trainer", "engine"])
    is_trainer = parser.parse_args().role == "trainer"
    # The trainer owns the channel, so the engine hears if it dies, and never loads an earlier run's weights.
    with tensorbus.connect().channel("weights", capacity=2, owned=is_trainer) as channel:
        (train if is_trainer else serve)(channel)
