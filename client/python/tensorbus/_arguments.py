"""Checks what callers pass, so that an error names the argument."""

import math
import numbers
import operator
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, SupportsIndex, get_args

from tensorbus import _native
from tensorbus._codec import _frameworks, _numpy
from tensorbus._errors import InvalidArgument, MissingArgument

Shape = SupportsIndex | Iterable[SupportsIndex]
FrameworkName = Literal["torch", "numpy", "tensorbus"]

_FRAMEWORKS = dict(
    zip(
        get_args(FrameworkName),
        (_native.Framework.TORCH, _native.Framework.NUMPY, _native.Framework.NONE),
        strict=True,
    )
)

# torch's other types of device. The bus has no memory on them, but a plan can stand for one.
_OTHER_DEVICES = (
    "fpga|hip|hpu|ideep|ipu|lazy|maia|mkldnn|mps|mtia|opencl|opengl|privateuseone|ve|vulkan|xla|xpu"
)


def text(value: str, argument: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{argument} is not valid Unicode: {value!r:.100}") from None
    return value


def path(value: str | os.PathLike[str], argument: str) -> Path:
    """Absolute, and with `~` expanded."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a path, not {type(value).__name__}")
    if not os.fspath(value) or "\0" in os.fsdecode(value):
        raise InvalidArgument(f"{argument} is empty, or has a zero byte: {value!r:.100}")
    return Path(os.path.expanduser(os.fsdecode(value))).absolute()


def tag(value: str | None) -> str | None:
    return None if value is None else text(value, "tag")


def required_tag(value: str | None, what: str) -> str:
    if value is None:
        raise MissingArgument(
            f"{what} needs a tag: text that changes whenever what it builds would, such as a revision, or a "
            "file's size and time. What was built stays on the bus, and a later run that has the same tag "
            "gets it without building."
        )
    return text(value, "tag")


def count(value: SupportsIndex, argument: str, least: int) -> int:
    if not isinstance(value, int) and not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an int, not {type(value).__name__}")
    number = operator.index(value)
    if not least <= number < 2**63:
        raise InvalidArgument(f"{argument} must be from {least} to 2**63 - 1, not {number}")
    return number


def seconds(value: float | None, argument: str = "timeout") -> float:
    """None is endless."""
    if value is None:
        return math.inf
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{argument} must be a number of seconds or None, not {type(value).__name__}")
    if math.isnan(value):
        raise InvalidArgument(f"{argument} is NaN")
    return float(value)


def deadline(timeout: float | None) -> float:
    """On `time.monotonic`. It is 0 for a call that is not to wait."""
    if timeout is None:
        return math.inf
    return time.monotonic() + span if (span := seconds(timeout)) > 0 else 0


def capacity(value: int | None) -> int | None:
    return None if value is None else count(value, "capacity", 1)


def shape(value: Shape) -> list[int]:
    sizes = value if isinstance(value, Iterable) else [value]
    return [count(size, "each size of a shape", 0) for size in sizes]


def dtype(value: Any) -> str:
    """From a name, or from a dtype of torch or NumPy."""
    name = str(value).removeprefix("torch.")
    if name in _native.DTYPES:
        return name
    try:
        return _numpy.name_of_dtype_like(value)
    except TypeError:
        known = ", ".join(_native.DTYPES)
        raise InvalidArgument(f"the bus has no dtype {value!r:.100}. It has {known}.") from None


def named_device(name: str) -> _native.Device:
    """For a name that torch or the bus has given. It may be of a type that a plugin has added."""
    kind, _, index = name.partition(":")
    if kind in ("cpu", "meta"):
        return _native.CPU if kind == "cpu" else _native.META
    return _native.Device.cuda(int(index)) if kind == "cuda" else _native.Device.other(kind, int(index or -1))


def device(value: object) -> _native.Device:
    """From a name or a `torch.device`."""
    name = str(value)
    if name == "cuda":
        cuda = _frameworks.started_torch_cuda()
        return _native.Device.cuda(cuda.current_device() if cuda else 0)
    if re.fullmatch(f"cpu|meta|(cuda|{_OTHER_DEVICES})(:[0-9]{{1,9}})?", name):
        return named_device(name)
    raise InvalidArgument(f"device must be 'cpu' or 'meta', or a GPU such as 'cuda:0', not {name!r}")


def framework(name: FrameworkName | None) -> _native.Framework | None:
    if name is not None and name not in _FRAMEWORKS:
        raise InvalidArgument(f"framework must be 'torch', 'numpy', 'tensorbus' or None, not {name!r}")
    return _FRAMEWORKS.get(name)
