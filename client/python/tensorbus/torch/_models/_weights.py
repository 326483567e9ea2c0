"""A module as the value of a name: a state dict of all its tensors, with all else in the `_metadata`.

That has a note for each submodule, by its path. The note of the path "" also has what concerns the whole.
"""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from tensorbus._codec._composites import METADATA
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _private
from tensorbus.torch._models import _properties, _subclasses, _transformers
from tensorbus.torch._models._attributes import PlainData
from tensorbus.torch._models._slots import Slots, join, listed

State = Mapping[str, torch.Tensor]

EXTRA_STATE = "_extra_state"
# Those of a structure that are not among the weights, such as one in a closure.
OTHER_TENSORS = "other_tensors"
PLAIN_DATA = "plain_data"
PROPERTIES = "properties"
SUBCLASSES = "subclasses"


def has_extra_state(module: Module) -> bool:
    return type(module).get_extra_state is not Module.get_extra_state


def _check_nothing_is_left_out(slots: Slots) -> None:
    if on_meta := [repr(key) for key, slot in slots.tensors.items() if slot.tensor.is_meta]:
        raise InvalidArgument(f"the module has no data for {listed(on_meta)}, which lie on meta")
    found = {id(slot.tensor) for slot in slots.tensors.values()} | set(map(id, slots.subclasses.values()))
    hidden = [
        repr(key)
        for key, item in slots.modules[""].state_dict(keep_vars=True).items()
        if key not in slots.tensors and id(item) not in found and key.rpartition(".")[2] != EXTRA_STATE
    ]
    if hidden:
        raise InvalidArgument(
            f"the module keeps {listed(hidden)} in a form of its own, which cannot be shared"
        )


def as_sent(tensor: torch.Tensor) -> torch.Tensor:
    """One that is no leaf is derived from parameters, as under weight_norm."""
    if _subclasses.is_subclass(tensor):
        return _subclasses.own_bytes_of(tensor)
    return tensor if tensor.is_leaf else tensor.detach()


def take(slots: Slots) -> State:
    _check_nothing_is_left_out(slots)
    sent = {id(slot.tensor): as_sent(slot.tensor) for slot in slots.tensors.values()}
    state = collections.OrderedDict((key, sent[id(slot.tensor)]) for key, slot in slots.tensors.items())
    notes: dict[str, dict[str, Any]] = {}
    data = PlainData()
    for path, part in slots.modules.items():
        own = _private.buffers_and_attributes_of(part)
        notes[path] = {
            "version": _private.version_of(part),
            "training": bool(part.training),
            "set": [key for key in own if join(path, key) in slots.tensors],
            "unset": [key for key, item in own.items() if item is None],
            PLAIN_DATA: data.note_of(part),
            **_transformers.settings_of(part),
        }
        if properties := _properties.values_of(part):
            notes[path][PROPERTIES] = properties
        if has_extra_state(part):
            notes[path][EXTRA_STATE] = part.get_extra_state()
    if slots.subclasses:
        notes[""][SUBCLASSES] = {key: _subclasses.describe(item) for key, item in slots.subclasses.items()}
    setattr(state, METADATA, notes)
    return state


def main_note(value: object) -> dict[str, Any]:
    """Empty unless the value is from `take`."""
    notes = getattr(value, METADATA, None)
    note = notes.get("") if isinstance(notes, dict) else None
    return note if isinstance(note, dict) and "training" in note else {}
