"""Plans a transformer of 70 billion parameters with no memory. Then two workers fill in a small one."""

import dataclasses
import multiprocessing
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import tensorbus
import tensorbus.torch

WORKERS = 2


@dataclasses.dataclass(frozen=True)
class Size:
    words: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    layers: int
    is_tied: bool


LARGE = Size(words=128_256, width=8192, hidden=28_672, heads=64, key_heads=8, layers=80, is_tied=False)
SMALL = Size(words=100, width=32, hidden=64, heads=4, key_heads=2, layers=2, is_tied=True)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        self.widths = [size.width, *2 * [size.key_heads * self.head_width]]
        self.norms = nn.ModuleList(nn.RMSNorm(size.width) for _ in range(2))
        self.attention_in = nn.Linear(size.width, sum(self.widths), bias=False)
        self.attention_out = nn.Linear(size.width, size.width, bias=False)
        self.up = nn.Linear(size.width, 2 * size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        parts = self.attention_in(self.norms[0](stream)).split(self.widths, -1)
        heads = (part.unflatten(-1, (-1, self.head_width)).transpose(0, 1) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        stream = stream + self.attention_out(mixed.transpose(0, 1).flatten(1))
        gate, value = self.up(self.norms[1](stream)).chunk(2, -1)
        return stream + self.down(functional.silu(gate) * value)


def transformer(size: Size) -> nn.Sequential:
    embedding, head = nn.Embedding(size.words, size.width), nn.Linear(size.width, size.words, bias=False)
    if size.is_tied:
        head.weight = embedding.weight
    return nn.Sequential(embedding, *(Block(size) for _ in range(size.layers)), nn.RMSNorm(size.width), head)


def plan_the_large_one() -> None:
    with tensorbus.torch.dry_run():
        model = transformer(LARGE).to("cuda:0", torch.bfloat16)
        for index, block in enumerate(model[1:-2]):
            block.to(f"cuda:{index * 4 // LARGE.layers}")
    print(f"{sum(weight.numel() for weight in model.parameters()) / 1e9:.1f} billion parameters need")
    for device, nbytes in tensorbus.footprint(model).items():
        print(f"  {nbytes / 2**30:.1f} GiB on {device}")
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(f"and planning them took {peak_kib >> 10} MiB")


def work(bus: tensorbus.Bus, rank: int) -> None:
    # Both workers get the same memory, whichever asks first.
    state = bus.materialize(bus.get("plan"))
    with torch.device("meta"):
        model = transformer(SMALL)
    model.load_state_dict(state, assign=True)
    torch.manual_seed(rank)
    for weight in list(model.parameters())[rank::WORKERS]:
        nn.init.normal_(weight, std=0.2)
    bus.put(f"filled {rank}", True)
    for other in range(WORKERS):
        bus.get(f"filled {other}", timeout=60)
    bus.channel("outputs").send(model(torch.arange(8)).detach())


def share_the_small_one(bus: tensorbus.Bus) -> None:
    with tensorbus.torch.dry_run():
        bus.put("plan", transformer(SMALL).state_dict(keep_vars=True))
    workers = [multiprocessing.Process(target=work, args=(bus, rank)) for rank in range(WORKERS)]
    for worker in workers:
        worker.start()
    first, second = (bus.channel("outputs").recv(timeout=60) for _ in workers)
    for worker in workers:
        worker.join()
    print(f"The workers' outputs sum to {first.sum():.4f}, and are equal: {torch.equal(first, second)}")
    for name in ["plan", *(f"filled {rank}" for rank in range(WORKERS))]:
        bus.delete(name)


if __name__ == "__main__":
    plan_the_large_one()
    share_the_small_one(tensorbus.connect())
