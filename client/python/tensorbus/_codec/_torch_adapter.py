"""What the package needs of torch, which is optional. `tensorbus.torch` registers the one adapter."""

import importlib
import warnings
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import wrapt

from tensorbus._errors import Unavailable
from tensorbus._native import Bus, Composite, PrivateView, Storage, Tensor

if TYPE_CHECKING:
    import torch

# A storage that one view uses: what tells it from others, the view's device, and its address and size.
# Private memory is told by its address alone, since each framework has an object of its own for the same
# bytes.
Use = tuple[Hashable | None, str, int, int]


class TorchAdapter(Protocol):
    # Values.
    def to_node(self, tensor: "torch.Tensor", bus: Bus, /) -> Tensor | PrivateView | Composite: ...
    def storage_node(self, storage: Any, bus: Bus, /) -> Composite: ...
    def from_leaf(self, leaf: Tensor, /) -> "torch.Tensor": ...
    def assemble(self, tag: str, fields: dict[str, Any], /) -> Any: ...
    def from_name(self, tag: str, name: str, /) -> "torch.dtype | torch.device": ...
    def storage_of(self, value: Any, /) -> Storage | None: ...

    # Records.
    def to_fields(self, tensor: "torch.Tensor", /) -> dict[str, Any]: ...
    def from_fields(self, fields: dict[str, Any], /) -> "torch.Tensor": ...

    # Plans. A leaf is a tensor or a storage of torch's.
    def is_meta(self, leaf: Any, /) -> bool: ...
    def twin_of(self, leaf: Any, /) -> Any: ...
    def standing_for(self, twin: Any, original: Any, /) -> Any: ...
    def twin_in_bus(self, storage: "torch.UntypedStorage", /) -> Storage: ...
    def uses_of(self, leaf: Any, /) -> Iterator[Use]: ...
    def check_is_not_split(self, metas: list[object], bus: Bus, /) -> None: ...

    # Pickling.
    def leads_to_a_loader(self, writer: object, /) -> bool: ...
    def failed_batch(self, result: tuple[object, object], /) -> tuple[object, object]: ...


registered: TorchAdapter | None = None


def register(adapter: TorchAdapter) -> None:
    global registered  # noqa: PLW0603
    registered = adapter


def torch_adapter() -> TorchAdapter:
    """Imports torch if need be. Raises Unavailable."""
    if registered is None:
        try:
            importlib.import_module("tensorbus.torch")
        except Exception as error:
            raise Unavailable(f"it needs torch, which cannot be imported ({error})") from error
    assert registered is not None
    return registered


def _on_torch_import(module: object) -> None:
    # A program that hides torch leaves None in its place.
    if module is None:
        return
    try:
        importlib.import_module("tensorbus.torch")
    except Exception as error:
        # The program may use the bus only for NumPy, so its import of torch must not fail.
        warnings.warn(f"tensorbus cannot work with this torch: {error!r}", RuntimeWarning, stacklevel=1)


def load_with_torch() -> None:
    """The adapter keeps torch from moving bus memory, which torch can get through NumPy or DLPack too.

    So it must be there from the moment that torch is, whichever of the two the program imports first.
    """
    wrapt.register_post_import_hook(_on_torch_import, "torch")
