"""Has transformers convert a checkpoint's keys, as `from_pretrained` does for a file."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorbus.torch._models._slots import Slots

# Speech models mask their input with it while they train, and their published checkpoints often lack it.
_ONLY_FOR_TRAINING = "masked_spec_embed"


class _AsStored(torch.Tensor):
    """Stays where it is when transformers would cast it, or move it to the cpu, and so make a copy."""

    def to(self, *_arguments: Any, **_options: Any) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Its progress bar and its report would be of a model that the caller never sees."""
    logging = importlib.import_module("transformers.utils.logging")
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


def converted(tensors: Mapping[str, torch.Tensor], slots: Slots) -> dict[str, torch.Tensor]:
    """The checkpoint under the keys of a transformers model, with the buffers that no checkpoint has.

    transformers makes up the weights that a checkpoint lacks or has in another shape. Those are left out,
    or kept in their wrong shape, so that the caller reports them.
    """
    module: Any = slots.modules[""]
    with _quietly(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        loaded, report = type(module).from_pretrained(
            None,
            config=module.config,
            generation_config=getattr(module, "generation_config", None),
            state_dict={key: tensor.detach().as_subclass(_AsStored) for key, tensor in tensors.items()},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,
        )
    ours = {id(tensor.untyped_storage()) for tensor in tensors.values()}
    found = {
        key: tensor.as_subclass(torch.Tensor)
        for key, tensor in loaded.state_dict().items()
        if key not in report["missing_keys"]
        or key.endswith(_ONLY_FOR_TRAINING)
        or id(tensor.untyped_storage()) in ours
    }
    device = next((tensor.device for tensor in tensors.values()), None)
    for key, buffer in loaded.named_buffers(remove_duplicate=False):
        if (slot := slots.tensors.get(key)) and not slot.is_saved and slot.tensor.is_meta:
            found[key] = buffer.to(device)
    found |= {key: torch.empty(()).expand(shape) for key, shape, _ in report["mismatched_keys"]}
    return found | {key: torch.empty(()) for key in report["unexpected_keys"]}
