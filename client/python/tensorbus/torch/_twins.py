"""The meta twins of torch's tensors and storages, and the storages that those use."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import TypedStorage, UntypedStorage
from torch.nn import Parameter

from tensorbus import _native
from tensorbus._codec._torch_adapter import Use
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _fake, _layouts, _plans, _private, _storages, _values
from tensorbus.torch._private import FakeTensor

# A private storage carries, in this attribute, a storage of the bus that stands for it in the converter.
_TOKEN = "_tensorbus_token"


def twin_in_bus(storage: UntypedStorage) -> _native.Storage:
    key = _storages.find(storage)
    # Each of torch's storages over one readonly id has writes of its own.
    is_whole = (
        key is not None and key.nbytes == storage.nbytes() and not (key.readonly and key.device == "cpu")
    )
    if hasattr(storage, _TOKEN) or key is None or not is_whole:
        key = _private.notes_of(storage).setdefault(_TOKEN, _native.new_token())
    twin = _native.twin_of(key)
    _native.grow(twin, storage.nbytes())
    return twin


def _storage_twin(storage: UntypedStorage) -> UntypedStorage:
    twin = _storages.to_torch(_native.all_bytes(twin_in_bus(storage)))
    _plans.note_storage(twin)
    return twin


def _device_of(leaf: Any) -> Any:
    return (leaf if isinstance(leaf, torch.Tensor) else _private.untyped_storage(leaf)).device


def is_meta(leaf: Any) -> bool:
    return isinstance(leaf, FakeTensor) or _device_of(leaf).type == "meta"


@_fake.outside_the_mode
def twin_of(leaf: Any) -> Any:
    if isinstance(leaf, UntypedStorage):
        return _storage_twin(leaf)
    if isinstance(leaf, TypedStorage):
        return _private.typed_storage(_storage_twin(_private.untyped_storage(leaf)), leaf.dtype)
    _values.check_class(leaf)
    if not _layouts.is_strided(leaf):
        if leaf.layout is torch.strided:
            raise InvalidArgument("torch has no meta form of a strided nested tensor. Use the jagged layout.")
        tag, fields = _layouts.take_apart(leaf)
        return _layouts.assemble(tag, fields | {k: twin_of(v) for k, v in _layouts.on_device(fields).items()})
    storage = _storage_twin(leaf.untyped_storage())
    twin = _storages.view_of(storage, leaf.dtype, leaf.storage_offset(), leaf.shape, leaf.stride())
    _private.set_lazy_bits(twin, leaf.is_conj(), leaf.is_neg())
    return _layouts.with_autograd(twin, leaf.requires_grad, isinstance(leaf, Parameter))


@_fake.outside_the_mode
def _fake_over(twin: torch.Tensor, device: str, mode: Any) -> torch.Tensor:
    if not _layouts.is_strided(twin):
        tag, fields = _layouts.take_apart(twin)
        parts = {key: _fake_over(part, device, mode) for key, part in _layouts.on_device(fields).items()}
        return _layouts.assemble(tag, fields | parts)
    fake = _fake.over(twin.detach(), device, mode)
    return _layouts.with_autograd(fake, twin.requires_grad, isinstance(twin, Parameter))


def standing_for(twin: Any, original: Any) -> Any:
    """Only a view can stand for a device, so a bare storage stays as it is."""
    if not isinstance(twin, torch.Tensor):
        return twin
    return _fake_over(twin, str(original.device), _fake.current_mode())


def uses_of(leaf: Any) -> Iterator[Use]:
    if isinstance(leaf, torch.Tensor):
        _values.check_class(leaf)
        if not _layouts.is_strided(leaf):
            for part in _layouts.on_device(_layouts.take_apart(leaf)[1]).values():
                yield from uses_of(part)
            return
        _fake.check_is_concrete(leaf)
        storage = leaf.untyped_storage()
    else:
        storage = _private.untyped_storage(leaf)
    device = str(_device_of(leaf))
    if shared := _storages.find(storage):
        yield shared, device, 0, shared.nbytes
    elif storage.device.type in ("cpu", "cuda"):
        yield None, device, storage.data_ptr(), storage.nbytes()
    else:
        yield storage, device, 0, storage.nbytes()
