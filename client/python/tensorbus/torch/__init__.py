"""Puts `torch.multiprocessing` and `DataLoader` on the bus. Start at `install`."""

from tensorbus.torch._install import install, uninstall
from tensorbus.torch._share import share_

__all__ = ["install", "share_", "uninstall"]
