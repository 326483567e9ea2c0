"""A module as the value of a name: a state dict of all its tensors, with all else in the `_metadata`."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter

from tensorbus._codec._composites import METADATA
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _layouts, _private
from tensorbus.torch._models import _properties, _transformers
from tensorbus.torch._models._attributes import PlainData
from tensorbus.torch._models._slots import Slot, Slots, Store, check_nothing_hides_on_meta, join, listed

Tensors = dict[str, torch.Tensor]

_EXTRA_STATE = "_extra_state"
_PLAIN_DATA = "plain_data"
_PROPERTIES = "properties"


def _has_extra_state(module: Module) -> bool:
    return type(module).get_extra_state is not Module.get_extra_state


def _check_nothing_is_left_out(module: Module, slots: Slots) -> None:
    if on_meta := [repr(key) for key, slot in slots.tensors.items() if slot.tensor.is_meta]:
        raise InvalidArgument(f"the module has no data for {listed(on_meta)}, which lie on meta")
    found = {id(slot.tensor) for slot in slots.tensors.values()}
    hidden = [
        repr(key)
        for key, item in module.state_dict(keep_vars=True).items()
        if key not in slots.tensors and id(item) not in found and key.rpartition(".")[2] != _EXTRA_STATE
    ]
    if hidden:
        raise InvalidArgument(
            f"the module keeps {listed(hidden)} in a form of its own, which cannot be shared"
        )


def take(module: Module) -> Mapping[str, torch.Tensor]:
    slots = Slots(module)
    _check_nothing_is_left_out(module, slots)
    # Such a tensor is derived from parameters, as under weight_norm.
    as_leaf = {
        id(slot.tensor): slot.tensor.detach() for slot in slots.tensors.values() if not slot.tensor.is_leaf
    }
    state = collections.OrderedDict(
        (key, as_leaf.get(id(slot.tensor), slot.tensor)) for key, slot in slots.tensors.items()
    )
    notes: dict[str, dict[str, Any]] = {}
    data = PlainData()
    for path, part in slots.modules.items():
        own = _private.buffers_and_attributes_of(part)
        notes[path] = {
            "version": _private.version_of(part),
            "training": bool(part.training),
            "set": [key for key in own if join(path, key) in slots.tensors],
            "unset": [key for key, item in own.items() if item is None],
            _PLAIN_DATA: data.note_of(part),
            **_transformers.settings_of(part),
        }
        if properties := _properties.values_of(part):
            notes[path][_PROPERTIES] = properties
        if _has_extra_state(part):
            notes[path][_EXTRA_STATE] = part.get_extra_state()
    setattr(state, METADATA, notes)
    return state


def has_modes(value: object) -> bool:
    """Whether it is from `take`."""
    return "training" in (getattr(value, METADATA, None) or {}).get("", {})


def _notes_by_path(value: object, module: Module, slots: Slots) -> dict[str, Mapping[str, Any]]:
    """A part that the sender lacked, such as a head, takes the mode of the whole."""
    if not has_modes(value):
        return {}
    notes = getattr(value, METADATA)
    lacked = {"training": notes[""]["training"]}
    return {
        path: next((notes[s] for s in _transformers.spellings(path, module) if s in notes), lacked)
        for path in slots.modules
    }


def _with_ties(tensors: Tensors, slots: Slots) -> Tensors:
    """A file may have a tied weight under one of its keys only."""
    by_slot = {id(slot.tensor): tensors[key] for key, slot in slots.tensors.items() if key in tensors}
    tied = {
        key: by_slot[id(slot.tensor)] for key, slot in slots.tensors.items() if id(slot.tensor) in by_slot
    }
    return tied | tensors


def _late_attributes(notes: Mapping[str, Any], slots: Slots) -> dict[str, Store]:
    """Tensors that the sender's module got after its constructor, such as a cache, and how to set each."""
    return {
        join(path, key): functools.partial(setattr, part, key)
        for path, part in slots.modules.items()
        for key in notes.get(path, {}).get("set", ())
        if getattr(part, key, None) is None
    }


def _stale_caches(notes: Mapping[str, Any], tensors: Tensors, slots: Slots) -> set[str]:
    """The module has filled them, perhaps from its old weights, and the sender's were None."""
    return {
        join(path, key)
        for path, part in slots.modules.items()
        for key in _private.buffers_and_attributes_of(part)
        if (slot := slots.tensors.get(join(path, key))) and not slot.is_saved and not slot.tensor.is_meta
        if notes and join(path, key) not in tensors
        if key in notes[path].get("unset", ()) or getattr(type(part), key, True) is None
    }


def _check_fit(
    name: str, tensors: Tensors, notes: Mapping[str, Any], slots: Slots, needed: Iterable[str]
) -> None:
    late = _late_attributes(notes, slots)
    absent = {key: slots.tensors[key] for key in needed if key not in tensors}
    shapes = {
        key: (tuple(tensors[key].shape), tuple(slot.tensor.shape))
        for key, slot in slots.tensors.items()
        if key in tensors and not torch.nn.parameter.is_lazy(slot.tensor)
    }
    faults = {
        "missing": [repr(key) for key, slot in absent.items() if slot.is_saved],
        "missing, and in no state dict": [repr(key) for key, slot in absent.items() if not slot.is_saved],
        "missing extra state, which only put_module stores": [
            repr(join(path, _EXTRA_STATE))
            for path, part in slots.modules.items()
            if _has_extra_state(part) and _EXTRA_STATE not in notes.get(path, {})
        ],
        "unexpected": [repr(key) for key in tensors if key not in slots.tensors and key not in late],
        "wrongly shaped": [
            f"{key!r} is {has} and the module's {wants}"
            for key, (has, wants) in shapes.items()
            if has != wants
        ],
        "without data": [repr(key) for key, tensor in tensors.items() if tensor.is_meta],
    }
    if lines := [f"\n  {fault}: {listed(keys)}" for fault, keys in faults.items() if keys]:
        raise InvalidArgument(f"{name!r} does not fit the module, which is unchanged:{''.join(lines)}")


def _for_slot(tensor: torch.Tensor, slot: Slot, parameters: dict[object, Parameter]) -> torch.Tensor:
    if not isinstance(slot.tensor, Parameter):
        return tensor.detach() if isinstance(tensor, Parameter) and slot.is_saved else tensor
    if not isinstance(tensor, Parameter):
        # A state dict has a tied weight as several tensors.
        place = _layouts.place_of(tensor) if _layouts.is_strided(tensor) else id(tensor)
        requires_grad = slot.tensor.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
        tensor = parameters.setdefault(place, Parameter(tensor, requires_grad))
    if type(slot.tensor) is Parameter:
        vars(tensor).update(vars(slot.tensor))
    return tensor


def give(module: Module, name: str, value: object) -> None:
    """Checks all before it changes anything."""
    if not isinstance(value, Mapping) or not all(
        isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in value.items()
    ):
        raise InvalidArgument(f"the value named {name!r} is not a dict from keys to tensors")
    slots = Slots(module)
    notes = _notes_by_path(value, module, slots)
    tensors = _with_ties(_transformers.renamed(value, module, slots.tensors), slots)
    late, stale = _late_attributes(notes, slots), _stale_caches(notes, tensors, slots)
    # A state dict has only what is saved, so a module keeps the rest, if that has data.
    needed = [
        key
        for key, slot in slots.tensors.items()
        if key not in stale and (notes or slot.is_saved or slot.tensor.is_meta)
    ]
    _check_fit(name, tensors, notes, slots, needed)
    check_nothing_hides_on_meta(module, {id(slot.tensor) for slot in slots.tensors.values()})

    parameters: dict[object, Parameter] = {}
    changes = [
        (slot.store, _for_slot(tensors[key], slot, parameters))
        for key, slot in slots.tensors.items()
        if key in tensors
    ]
    changes += [(store, tensors[key]) for key, store in late.items() if key in tensors]
    for store, tensor in changes:
        store(tensor)
    for key in stale:
        slots.tensors[key].store(None)
    # Only now, because a container that changes is copied, and must have its new tensors by then.
    _give_settings(slots.modules, notes)


def _give_settings(parts: Mapping[str, Module], notes: Mapping[str, Mapping[str, Any]]) -> None:
    for path, note in notes.items():
        _transformers.apply_settings(parts[path], note)
    data = PlainData()
    plain = {path: note[_PLAIN_DATA] for path, note in notes.items() if _PLAIN_DATA in note}
    attributes = data.changes_for(parts, plain)
    data.update_closures(parts.values())
    for path, note in notes.items():
        part = parts[path]
        vars(part).update(attributes[path])
        part.training = note["training"]
        if _EXTRA_STATE in note and _has_extra_state(part):
            part.set_extra_state(note[_EXTRA_STATE])
    # Last, since a property may read any of the above.
    for path, note in notes.items():
        _properties.restore(parts[path], note.get(_PROPERTIES, {}))
