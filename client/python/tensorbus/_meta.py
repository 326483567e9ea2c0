"""Plans: values whose storages have no memory."""

import collections
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, cast

import numpy as np

from tensorbus import _arguments, _native
from tensorbus._codec import _numpy, _trees
from tensorbus._codec._decode import decode
from tensorbus._codec._encode import encode
from tensorbus._codec._kinds import TORCHS, Leaf, leaf_kind
from tensorbus._codec._torch_adapter import Use, torch_adapter
from tensorbus._errors import InvalidArgument
from tensorbus._native import Storage, Tensor

# By the id of a private array that owns its memory.
_array_tokens: dict[int, Storage] = {}


def _is_torchs(leaf: object) -> bool:
    return leaf_kind(type(leaf)) in TORCHS


def _unknown(leaf: object) -> TypeError:
    return TypeError(f"a {type(leaf).__name__} does not reveal its storage. Use Bus.share of it.")


def _twin_view(tensor: Tensor, flags: _native.Flags) -> Tensor:
    twin = _native.twin_of(tensor.storage)
    return _native.tensor_of(twin, tensor.dtype, tensor.shape, tensor.strides, tensor.offset, flags)


def _allocation_under(array: _numpy.Array) -> tuple[Any, int, int]:
    """The array or torch storage that has a private array's memory, and its address and size."""
    root = _numpy.root_of(array)
    if leaf_kind(type(root.base)) is Leaf.TORCH_TENSOR:
        storage = cast(Any, root.base).untyped_storage()
        # After a move, the array has the storage's old bytes.
        if 0 <= root.ctypes.data - storage.data_ptr() < storage.nbytes():
            return storage, storage.data_ptr(), storage.nbytes()
    begin, end = _numpy.byte_bounds(root) if root.size else (0, 0)
    return root, begin, end - begin


def _twin_of_array_memory(root: _numpy.Array, nbytes: int) -> Storage:
    fresh = _native.new_token()
    token = _array_tokens.setdefault(id(root), fresh)
    if token is fresh:
        weakref.finalize(root, _array_tokens.pop, id(root))
    twin = _native.twin_of(token)
    _native.grow(twin, nbytes)
    return twin


def _array_twin(array: _numpy.Array) -> Tensor:
    leaf = _numpy.to_leaf(array)
    if isinstance(leaf, Tensor):
        return _twin_view(leaf, _native.Flags())
    owner, begin, nbytes = _allocation_under(array)
    offset, rest = divmod(array.ctypes.data - begin, array.itemsize) if array.size else (0, 0)
    if rest:
        raise InvalidArgument(f"a {array.dtype} view starts partway through an element of its memory")
    is_torchs = _is_torchs(owner)
    twin = torch_adapter().twin_in_bus(owner) if is_torchs else _twin_of_array_memory(owner, nbytes)
    dtype, strides = _numpy.name_of_dtype_like(array.dtype), [s // array.itemsize for s in array.strides]
    return _native.tensor_of(twin, dtype, array.shape, strides, offset, _native.Flags())


def _twin(leaf: Any) -> Any:
    if _is_meta(leaf):
        return leaf
    if _is_torchs(leaf):
        return torch_adapter().twin_of(leaf)
    if isinstance(leaf, Storage):
        return _native.twin_of(leaf)
    if isinstance(leaf, Tensor):
        return _twin_view(leaf, _native.flags_of(leaf) or _native.Flags())
    if isinstance(leaf, np.ndarray):
        return _array_twin(leaf)
    raise _unknown(leaf)


def _twin_for_its_device(leaf: Any) -> Any:
    twin = _twin(leaf)
    if twin is leaf or isinstance(twin, Storage):
        return twin
    if _is_torchs(leaf):
        return torch_adapter().standing_for(twin, leaf)
    return _native.standing_for(twin, _arguments.named_device(getattr(leaf, "device", "cpu")))


def _uses(leaf: Any) -> Iterator[Use]:
    if _is_torchs(leaf):
        yield from torch_adapter().uses_of(leaf)
    elif isinstance(leaf, (Storage, Tensor)):
        storage = leaf if isinstance(leaf, Storage) else leaf.storage
        yield storage, leaf.device, 0, storage.nbytes
    elif not isinstance(leaf, np.ndarray):
        raise _unknown(leaf)
    elif shared := _numpy.storage_of(leaf):
        yield shared, "cpu", 0, shared.nbytes
    else:
        yield None, "cpu", *_allocation_under(leaf)[1:]


def _is_meta(leaf: Any) -> bool:
    if _is_torchs(leaf):
        return torch_adapter().is_meta(leaf)
    storage = leaf.storage if isinstance(leaf, Tensor) else leaf
    return isinstance(storage, Storage) and storage.device == "meta"


def to_meta(value: Any, *, keep_device: bool = False) -> Any:
    """The same structure, with a meta twin for each real tensor and storage. It needs no broker.

    Twins alias each other as the real ones do, across calls and messages too. A twin never keeps its real
    storage alive. An array's twin is a `tensorbus.Tensor`. A module, or another object that has tensors, is
    copied, with twins for them.

    With `keep_device`, each twin stands for its original's device, so a torch tensor's is a fake one.
    """
    return _trees.with_leaves(value, _twin_for_its_device if keep_device else _twin)


def footprint(value: Any) -> dict[str, int]:
    """The bytes that a value or a module needs on each device. Each storage counts once, and whole.

    A fake tensor counts for the device that it stands for, and a plain meta one under "meta".
    """
    leaves = list(_trees.leaves_of(value, misses_none=True))
    places: dict[Hashable, tuple[str, int]] = {}
    private: list[tuple[str, int, int]] = []
    for storage, device, address, nbytes in (use for leaf in leaves for use in _uses(leaf)):
        if storage is None:
            private.append((device, address, address + nbytes))
        elif storage not in places or places[storage][0] == "meta":
            places[storage] = device, nbytes
    totals: collections.Counter[str] = collections.Counter()
    for device, nbytes in places.values():
        totals[device] += nbytes
    counted_to: collections.Counter[str] = collections.Counter()
    for device, begin, end in sorted(private):
        totals[device] += max(end - max(begin, counted_to[device]), 0)
        counted_to[device] = max(counted_to[device], end)
    return dict(totals)


def _refuse_enclosed_meta(leaf: Any, owner: object) -> None:
    if _is_meta(leaf):
        raise InvalidArgument(
            f"a function in a {type(owner).__qualname__} keeps a meta tensor, and would keep it in the copy. "
            "Let it take the tensor from its arguments."
        )


def materialize(bus: _native.Bus, value: Any, device: _native.Device | None) -> Any:
    metas: list[object] = []

    def note(leaf: Any) -> Any:
        if not _is_meta(leaf):
            return leaf
        # Zeros are not the result of its autograd history.
        metas.append(leaf if getattr(leaf, "is_leaf", True) else leaf.detach())
        return metas[-1]

    # The second walk must meet the same objects, and a mapping may make its items anew each time.
    value = _trees.with_leaves(value, note, _refuse_enclosed_meta)
    if any(map(_is_torchs, metas)):
        torch_adapter().check_is_not_split(metas, bus)
    reals = decode(bus.materialize(encode(bus, metas), device), None)
    by_id = dict(zip(map(id, metas), reals, strict=True))
    return _trees.with_leaves(value, lambda leaf: by_id.get(id(leaf), leaf))
