"""Copies a name from the first host's broker to that of every other host.

tensorbus load weights model.safetensors     # On the first host.
torchrun --nnodes 3 --node-rank N --master-addr FIRST_HOST copy_to_hosts.py weights     # On each.
"""

import argparse

import torch.distributed as dist

import tensorbus.distributed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    name = parser.parse_args().name

    dist.init_process_group("gloo")
    version = tensorbus.distributed.broadcast(name, src=0)
    print(f"rank {dist.get_rank()} has {name!r} as version {version}")
    dist.destroy_process_group()
