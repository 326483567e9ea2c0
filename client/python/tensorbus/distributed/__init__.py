"""Copies names between hosts, over `torch.distributed`."""

from tensorbus.distributed._broadcast import broadcast

__all__ = ["broadcast"]
