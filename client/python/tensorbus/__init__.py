"""Share tensors between processes without copying them. Start at `connect`."""

from tensorbus import _labels, _native
from tensorbus._bus import Bus, connect
from tensorbus._captures import capture_scope
from tensorbus._channel import Channel, Subscription
from tensorbus._codec import _torch_adapter
from tensorbus._codec._classes import register
from tensorbus._codec._frameworks import is_valid, storage_id
from tensorbus._dataset._shared_list import SharedList
from tensorbus._errors import (
    BrokerLost,
    Closed,
    Error,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    OwnerGone,
    PermissionDenied,
    RemoteError,
    Timeout,
    Unavailable,
    WorkerLost,
)
from tensorbus._install import _pickler
from tensorbus._install._switch import install, uninstall
from tensorbus._leases import Job
from tensorbus._meta import footprint, to_meta
from tensorbus._native import Storage, Tensor
from tensorbus._report import Report, report
from tensorbus._request import Request
from tensorbus._server import Server
from tensorbus._service import Service

__version__: str = _native.VERSION

__all__ = [
    "BrokerLost",
    "Bus",
    "Channel",
    "Closed",
    "Error",
    "InvalidArgument",
    "Job",
    "NotFound",
    "OutOfMemory",
    "OwnerGone",
    "PermissionDenied",
    "RemoteError",
    "Report",
    "Request",
    "Server",
    "Service",
    "SharedList",
    "Storage",
    "Subscription",
    "Tensor",
    "Timeout",
    "Unavailable",
    "WorkerLost",
    "capture_scope",
    "connect",
    "footprint",
    "install",
    "is_valid",
    "register",
    "report",
    "storage_id",
    "to_meta",
    "uninstall",
]

# Tracebacks and pickles then use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__

_native.set_default_label(_labels.name_of_script())
_pickler.patch_pickler()
_torch_adapter.load_with_torch()
