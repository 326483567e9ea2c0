"""Puts `torch.multiprocessing` and `DataLoader` on the bus. Start at `install`."""

from tensorbus.torch._dry_run import dry_run
from tensorbus.torch._install import install, uninstall
from tensorbus.torch._share import share_

__all__ = ["dry_run", "install", "share_", "uninstall"]
