"""Puts torch's private tensors on the bus too."""

from tensorbus._bus import Bus
from tensorbus._install._switch import install_on
from tensorbus.torch import _private


def install(bus: Bus | None = None, *, pin: bool = False) -> None:
    """Makes `torch.multiprocessing` and `DataLoader` go through the bus, here and in child processes.

    Queues, pipes, pools, process arguments, `share_memory_()` and `is_shared()` keep their meaning. What the
    bus cannot take goes torch's own way. So does everything past a full quota, with one warning. It includes
    `tensorbus.install`, and raises Unavailable for a torch before 2.8.

    `bus` names the broker, and defaults to `connect()`. Calling this again changes only the broker and `pin`.

    With `pin`, a process that uses CUDA page-locks the bus memory that it receives, so that
    `DataLoader(pin_memory=True)` need not copy batches. That starts CUDA in no process.
    """
    _private.check_can_move_storages()
    install_on(bus, True, bool(pin))
