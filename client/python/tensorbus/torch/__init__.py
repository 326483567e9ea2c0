"""Puts `torch.multiprocessing` and `DataLoader` on the bus. Start at `install`, or `shared_module`."""

from tensorbus._codec import _torch_adapter
from tensorbus._install._switch import uninstall
from tensorbus.torch import _adapter
from tensorbus.torch._dry_run import dry_run
from tensorbus.torch._install import _guard
from tensorbus.torch._install._switch import install
from tensorbus.torch._models._modules import attach, put_module
from tensorbus.torch._models._shared_module import shared_module
from tensorbus.torch._share import share_

__all__ = ["attach", "dry_run", "install", "put_module", "share_", "shared_module", "uninstall"]

_guard.guard()
_torch_adapter.register(_adapter)
