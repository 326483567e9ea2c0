"""The habits of Hugging Face's models, which are known by their attributes. Other modules have none."""

import copy
import json
import sys
from collections.abc import Container, Mapping
from typing import Any, TypeVar

from torch.nn import Module

Item = TypeVar("Item")

_GENERATION = "generation_config"


def spellings(key: str, module: Module) -> tuple[str, ...]:
    """The key itself, and then with and without the base model's prefix."""
    prefix = getattr(module, "base_model_prefix", "")
    if not prefix:
        return (key,)
    return key, f"{prefix}.{key}".rstrip("."), "" if key == prefix else key.removeprefix(f"{prefix}.")


def with_or_without_head(
    items: Mapping[str, Item], module: Module, wanted: Container[str]
) -> dict[str, Item]:
    """Another module's items, under the keys that this one wants."""
    return {
        next((s for s in spellings(key, module) if s in wanted and (s == key or s not in items)), key): item
        for key, item in items.items()
    }


def base_class() -> Any:
    """That of all of transformers' models, or () if the program has not imported any."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def register_classes(module: Module) -> None:
    """For a module that was unpickled.

    A model's constructor tells transformers which outputs its class can record. Without that,
    `output_hidden_states=True` would give nothing, and no error.
    """
    base = base_class()
    for cls, part in {type(part): part for part in module.modules() if isinstance(part, base)}.items():
        base.__init__(object.__new__(cls), copy.copy(part.config))


def stands_for_hooks(key: str) -> bool:
    """Whether the attribute says that hooks or functions are in place. Those come from the skeleton."""
    return key == "gradient_checkpointing" or (key.startswith("_") and "hook" in key)


def is_generation_config(value: object) -> bool:
    return any(cls.__name__ == "GenerationConfig" for cls in type(value).__mro__)


def settings_of(module: Module) -> dict[str, str]:
    """What `from_pretrained` reads and `from_config` does not."""
    config: Any = getattr(module, _GENERATION, None)
    return {_GENERATION: config.to_json_string()} if hasattr(config, "to_json_string") else {}


def apply_settings(module: Module, note: Mapping[str, Any]) -> None:
    config: Any = getattr(module, _GENERATION, None)
    if _GENERATION in note and hasattr(config, "from_dict"):
        setattr(module, _GENERATION, type(config).from_dict(json.loads(note[_GENERATION])))
