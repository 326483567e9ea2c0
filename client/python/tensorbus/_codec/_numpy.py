"""NumPy arrays and scalars, to the bus and back."""

import functools
from typing import Any

import numpy as np

from tensorbus import _native
from tensorbus._errors import InvalidArgument
from tensorbus._native import PrivateView, Storage, Tensor

Array = np.ndarray[Any, np.dtype[Any]]

SCALAR = "numpy.scalar"

_FLAGS = _native.Flags(framework=_native.Framework.NUMPY)
_PORTABLE_NAMES = {np.longdouble: "longdouble", np.clongdouble: "clongdouble"}


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    name = _PORTABLE_NAMES.get(dtype.type, dtype.name)
    if name not in _native.DTYPES or not dtype.isnative:
        raise TypeError(f"its dtype is {dtype}, and the bus takes native-endian numbers and booleans")
    return name


def name_of_dtype_like(dtype: Any) -> str:
    if dtype is None:
        raise TypeError("None is no dtype")
    return _name_of(np.dtype(dtype))


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise InvalidArgument(f"NumPy has no {name}, unless ml_dtypes has it and is imported") from None


def root_of(array: Array) -> Array:
    """The array that all its views were taken from."""
    # as_strided puts an object that is no array into the chain.
    link: Any = array
    while (link := getattr(link, "base", None)) is not None:
        if isinstance(link, np.ndarray):
            array = link
    return array


def byte_bounds(array: Array) -> tuple[int, int]:
    """For one that is not empty. NumPy 1 and 2 have no name for this in common."""
    first = array.__array_interface__["data"][0]
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return first + below, first + sum(reaches) - below + array.itemsize


def _empty_storage_under(root: Array) -> Storage | None:
    """A storage of no bytes has no address to be found by."""
    return root.base.storage if isinstance(root.base, Tensor) and root.size == 0 else None


def storage_of(array: Array) -> Storage | None:
    root = root_of(array)
    return _native.storage_at(byte_bounds(root)[0], 1) if root.size else _empty_storage_under(root)


def check_class(array: Array) -> None:
    if type(array) not in (np.ndarray, np.memmap):
        raise TypeError(f"a {type(array).__name__} is more than its elements. Send np.asarray() of it.")


def to_leaf(array: Array) -> Tensor | PrivateView:
    check_class(array)
    dtype, root = _name_of(array.dtype), root_of(array)
    if storage := _empty_storage_under(root):
        strides = [stride // array.itemsize for stride in array.strides]
        return _native.tensor_of(storage, dtype, array.shape, strides, 0, _FLAGS)
    leaf = _native.leaf_of_array(array, root, dtype, array.shape, array.strides)
    if leaf is None:
        raise InvalidArgument(
            f"its strides {array.strides} are not whole {dtype} elements. Send a copy of it."
        )
    return leaf


def _why_no_array(tensor: Tensor) -> str:
    if tensor.storage.device == "meta":
        return "NumPy has no meta arrays. Materialize it first."
    if tensor.device != "cpu":
        return f"it is on {tensor.device}, and NumPy has no arrays on a GPU"
    return "NumPy has no conjugate or negative bit. The sender can resolve it first."


def to_array(tensor: Tensor, bases: dict[Storage, Tensor] | None = None) -> Array:
    """Arrays that are made with the same `bases` have one base object for each storage."""
    arguments = _native.array_arguments(tensor)
    if arguments is None:
        raise InvalidArgument(_why_no_array(tensor))
    name, storage, shape, offset, strides = arguments
    dtype = dtype_named(name)
    base: Any = _native.all_bytes(storage)
    if bases is not None:
        base = bases.setdefault(storage, base)
    if 0 in shape:
        # NumPy checks an empty view's reach against the buffer, so the strides come afterwards.
        return np.lib.stride_tricks.as_strided(np.ndarray(0, dtype, base), shape, strides)
    return np.ndarray(shape, dtype, base, offset, strides)


def as_array(tensor: Tensor, dtype: Any, copy: bool | None) -> Array:
    array = to_array(tensor)
    if copy is False and dtype is not None and array.dtype != dtype:
        raise InvalidArgument(f"a {array.dtype} tensor cannot become a {dtype} array without a copy")
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


def scalar_fields(scalar: np.generic) -> dict[str, Any]:
    return {"dtype": _name_of(scalar.dtype), "bytes": scalar.tobytes()}


def to_scalar(fields: dict[Any, Any]) -> Any:
    return np.frombuffer(fields["bytes"], dtype_named(fields["dtype"]))[0]
