"""Every use of a private name of torch. When a release of torch breaks tensorbus, look here."""

import importlib
import multiprocessing
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._subclasses import fake_tensor
from torch._utils import ExceptionWrapper
from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets_lengths
from torch.nn.utils import parametrize
from torch.utils.data._utils import collate

from tensorbus import _native
from tensorbus._errors import Unavailable

Weak = TypeVar("Weak", torch.Tensor, torch.UntypedStorage)

OLDEST_RELEASE = 2, 8

JaggedTensor = NestedTensor
FakeTensor = fake_tensor.FakeTensor
COMPILED_KEY = "_orig_mod"
COLLECTIVES_MODULE = "torch.distributed.distributed_c10d"

# What the stock collate allocates a batch with, in a worker.
NEW_SHARED = torch.UntypedStorage, "_new_shared"
# The methods of a storage with which torch moves it to shared memory of its own.
MOVES_TO_TORCHS_MEMORY = "_share_fd_cpu_", "_share_filename_cpu_"

from_capsule: Any = torch._C._from_dlpack
count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_function_modes = torch._C.DisableTorchFunction
without_fake_mode = fake_tensor.unset_fake_temporarily


class _ForgetfulConverter(fake_tensor.FakeTensorConverter):
    """Module.to() swaps fake parameters, which torch refuses while its memo has a weak reference to one."""

    def set_tensor_memo(self, t: torch.Tensor, v: Any) -> None:
        if not t.is_meta:
            super().set_tensor_memo(t, v)


class _ModeState(threading.local):
    def __init__(self) -> None:
        self.in_kernel_invocation = False
        self.enter_stack: list[Any] = []


def _for_each_thread(name: str) -> Any:
    return property(lambda mode: getattr(mode.state, name), lambda mode, to: setattr(mode.state, name, to))


class SharedFakeMode(fake_tensor.FakeTensorMode):
    """One that threads can share, and that never runs an operator on real bytes."""

    in_kernel_invocation = _for_each_thread("in_kernel_invocation")
    enter_stack = _for_each_thread("enter_stack")

    def __init__(self, note_results: Callable[[object], None]) -> None:
        # Jagged tensors need this, and it takes long to import.
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # noqa: PLC0415

        self.state = _ModeState()
        self._note_results = note_results
        super().__init__(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        self.fake_tensor_converter = _ForgetfulConverter()

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With no fake argument, torch would take `real.mul_(0)` for arithmetic on constants, and do it.
        is_real = args and type(args[0]) in (torch.Tensor, torch.nn.Parameter)
        if is_real and fake_tensor.should_allow_numbers_as_tensors(func):
            args = self.from_tensor(args[0]), *args[1:]
        results = super().dispatch(func, types, args, kwargs or {})
        self._note_results(results)
        return results


def active_fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def has_function_mode(cls: type) -> bool:
    return any(isinstance(mode, cls) for mode in torch.overrides._get_current_function_mode_stack())


def is_symbolic(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def finished_work() -> Any:
    """What an asynchronous collective returns."""
    future: Any = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future)


def store_and_timeout_of(group: Any, device: torch.device) -> tuple[Any, Any]:
    store = torch.distributed.distributed_c10d._get_process_group_store(group)
    return store, group._get_backend(device).options._timeout


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    """Unlike the public way, this does not warn that TypedStorage is deprecated."""
    untyped: torch.UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return untyped


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def check_can_move_storages() -> None:
    if _release() < OLDEST_RELEASE:
        raise Unavailable(
            f"moving tensors to the bus in place needs torch {'.'.join(map(str, OLDEST_RELEASE))} or later, "
            f"and this is {torch.__version__}. Upgrade torch, or send them on a channel."
        )


def notes_of(storage: torch.UntypedStorage) -> dict[str, Any]:
    """Its attributes, which from now on last as long as any of its tensors."""
    _native.hide_from_the_collector(storage)
    return vars(storage)


def revived(found: Weak) -> Weak:
    """For a tensor or a storage that has come from a weak reference."""
    found._fix_weakref()  # type: ignore[attr-defined]
    return found


def prepare_for_meta_operators() -> None:
    """They import Dynamo, whose import in torch 2.8 fails while new tensors are meta ones."""
    if _release() < (2, 9):
        importlib.import_module("torch._dynamo")


def is_importing_dynamo() -> bool:
    """In torch 2.8 that fails if new tensors are meta ones."""
    return getattr(getattr(sys.modules.get("torch._dynamo"), "__spec__", None), "_initializing", False)


def swap_bytes(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Existing views follow their storage."""
    if swap := getattr(first, "_swap_data_ptr_", None):
        swap(second)
    else:
        check_can_move_storages()
        _native.swap_torch_bytes(first, second, _release())


def is_only_view(tensor: torch.Tensor) -> bool:
    """Whether its storage has no tensor but this one, and the base that it may be a view of."""
    storage, base = tensor.untyped_storage(), tensor._base
    # A DLPack capsule keeps the tensor itself. A tensor's other users are its Python object and its views.
    if tensor._use_count() > 1 or (base is not None and base._use_count() > 2):
        return False
    known = 1 + (base is not None and base.untyped_storage() is storage)
    # The storage's Python object is one more user.
    return bool(torch._C._storage_Use_Count(storage._cdata) == known + 1)


def is_shared_by_torch(storage: torch.UntypedStorage) -> bool:
    base: Any = torch._C.StorageBase
    return bool(base.is_shared(storage))


def set_lazy_bits(tensor: torch.Tensor, conjugate: bool, negative: bool) -> None:
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)


def serves_the_stock_collate() -> bool:
    """For a replacement of `NEW_SHARED` to call. That collate writes every byte, and others may not."""
    # The frames between are the replacement's, and TypedStorage's.
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_globals is vars(collate)


def leads_to_a_loader(writer: object) -> bool:
    """Whether this process is a loader's worker, and that is the pipe of its batches."""
    arguments: tuple[Any, ...] = getattr(multiprocessing.current_process(), "_args", ())
    return (
        torch.utils.data.get_worker_info() is not None
        and len(arguments) > 3
        and getattr(arguments[3], "_writer", None) is writer
    )


def failed_batch(result: tuple[object, object]) -> tuple[object, object]:
    """What a worker sends in place of `result`, to raise the exception being handled in the loader."""
    return result[0], ExceptionWrapper(where="while a DataLoader worker sent a batch")


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The compressed indices if it has those, the plain indices, and the values, coalesced or not."""
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def nested_geometry(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "sizes": tensor._nested_tensor_size(),
        "strides": tensor._nested_tensor_strides(),
        "offsets": tensor._nested_tensor_storage_offsets(),
    }


def nested_view(
    values: torch.Tensor, sizes: torch.Tensor, strides: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return torch._nested_view_from_buffer(values, sizes, strides, offsets)


def jagged_parts(tensor: Any) -> dict[str, Any]:
    """The offsets and lengths are the tensor's own objects, since torch compares ragged sizes by them."""
    return {
        "values": tensor._values.detach(),
        "offsets": tensor._offsets,
        "lengths": tensor._lengths,
        "ragged_dim": tensor._ragged_idx,
        "min_length": tensor._maybe_min_seqlen,
        "max_length": tensor._maybe_max_seqlen,
    }


def jagged_view(parts: dict[str, Any]) -> torch.Tensor:
    view: torch.Tensor = nested_view_from_values_offsets_lengths(
        parts["values"],
        parts["offsets"],
        parts["lengths"],
        ragged_idx=parts["ragged_dim"],
        min_seqlen=parts["min_length"],
        max_seqlen=parts["max_length"],
    )
    return view


_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def contents_of(module: torch.nn.Module) -> tuple[Any, Any, set[str], Any, dict[str, Any]]:
    """Its live tables of parameters and buffers, the non-persistent keys, its children and attributes."""
    attributes = {key: item for key, item in vars(module).items() if key not in _MODULE_FIELDS}
    return (
        module._parameters,
        module._buffers,
        module._non_persistent_buffers_set,
        module._modules,
        attributes,
    )


def buffers_and_attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers | contents_of(module)[-1]


def forward_hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def version_of(module: torch.nn.Module) -> int:
    return module._version


def compiled_module_in(module: torch.nn.Module) -> torch.nn.Module | None:
    """None unless it is the wrapper that `torch.compile` gives."""
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return module._modules[COMPILED_KEY] if isinstance(module, wrapper) else None


def parametrize_class(module: torch.nn.Module, keys: list[str]) -> None:
    """For a module of the plain class that has its `parametrizations` already."""
    parametrize._inject_new_class(module)
    for key in keys:
        parametrize._inject_property(module, key)


def gradient_hooks_of(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Those of `register_hook`, and of `register_post_accumulate_grad_hook`."""
    return [*(tensor._backward_hooks or {}).values()], [*(tensor._post_accumulate_grad_hooks or {}).values()]


def only_wraps_others(tensor: torch.Tensor) -> bool:
    """For a tensor of a subclass. Such a one has no bytes of its own."""
    with torch._C.DisableTorchFunctionSubclass():
        dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return dispatches and torch.Tensor.data_ptr(tensor) == 0


def as_class(cls: type, tensor: torch.Tensor) -> torch.Tensor:
    """A leaf over the same bytes. It runs no code of either class."""
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor._make_subclass(cls, tensor, tensor.requires_grad)
