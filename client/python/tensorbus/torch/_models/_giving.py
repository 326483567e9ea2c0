"""Gives a module the tensors and the settings of a name."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter

from tensorbus.torch import _layouts
from tensorbus.torch._models import _properties, _subclasses, _transformers, _whole_modules
from tensorbus.torch._models._attributes import PlainData
from tensorbus.torch._models._fit import fit_of
from tensorbus.torch._models._slots import Slot, Slots, Store, check_nothing_hides_on_meta
from tensorbus.torch._models._weights import EXTRA_STATE, PLAIN_DATA, PROPERTIES, has_extra_state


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


def _set_data(own: torch.Tensor, new: torch.Tensor) -> None:
    """A gradient of the old weights goes, as it does with a new Parameter."""
    own.grad = None
    own.requires_grad_(own.requires_grad and (new.is_floating_point() or new.is_complex()))
    own.data = new.detach()


def give(module: Module, name: str, value: object) -> None:
    """Checks all before it changes anything."""
    slots = Slots(module)
    fit = fit_of(name, value, slots)
    check_nothing_hides_on_meta(slots.modules[""], {id(slot.tensor) for slot in slots.tensors.values()})

    parameters: dict[object, Parameter] = {}
    of_subclasses: dict[int, torch.Tensor] = {}
    places: dict[int, object] = {}
    is_whole = _whole_modules.is_whole(module)

    def can_change_in_place(own: torch.Tensor, new: torch.Tensor) -> bool:
        """Not if the name has two tensors where the module has one."""
        is_plain = _layouts.is_strided(own) and _layouts.is_strided(new) and not own.is_meta and own.is_leaf
        return is_plain and places.setdefault(id(own), _layouts.place_of(new)) == _layouts.place_of(new)

    def change_for(key: str, slot: Slot) -> tuple[Store, torch.Tensor]:
        tensor = fit.tensors[key]
        # DistributedDataParallel would not average the gradients of a new Parameter, and would not say so.
        keeps_object = id(slot.tensor) in slots.synchronized or (
            is_whole and (key in fit.subclasses) == (key in slots.subclasses)
        )
        if keeps_object and can_change_in_place(slot.tensor, tensor):
            return functools.partial(_set_data, slot.tensor), tensor
        if key in fit.subclasses:
            return slot.store, of_subclasses.setdefault(
                id(tensor), _subclasses.with_bytes(slot.tensor, tensor)
            )
        return slot.store, _for_slot(tensor, slot, parameters)

    others = _whole_modules.other_changes(module, name, value)
    changes = [change_for(key, slot) for key, slot in slots.tensors.items() if key in fit.tensors]
    changes += [
        (functools.partial(_set_data, own), new) for own, new in others if can_change_in_place(own, new)
    ]
    changes += [(store, fit.tensors[key]) for key, store in fit.late_attributes.items() if key in fit.tensors]
    for store, tensor in changes:
        store(tensor)
    for key in fit.stale_caches:
        slots.tensors[key].store(None)
    # Only now, because a container that changes is copied, and must have its new tensors by then.
    _give_settings(slots.modules, fit.notes)


def _give_settings(parts: Mapping[str, Module], notes: Mapping[str, Mapping[str, Any]]) -> None:
    for path, note in notes.items():
        _transformers.apply_settings(parts[path], note)
    data = PlainData()
    plain = {path: note[PLAIN_DATA] for path, note in notes.items() if PLAIN_DATA in note}
    attributes = data.changes_for(parts, plain)
    data.update_closures(parts.values())
    for path, note in notes.items():
        part = parts[path]
        vars(part).update(attributes[path])
        part.training = note["training"]
        if EXTRA_STATE in note and has_extra_state(part):
            part.set_extra_state(note[EXTRA_STATE])
    # Last, since a property may read any of the above.
    for path, note in notes.items():
        _properties.restore(parts[path], note.get(PROPERTIES, {}))
