"""Matches the tensors and notes of a name with the places of a module, and says what does not fit."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from tensorbus._codec._composites import METADATA
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _private
from tensorbus.torch._models import _checkpoints, _subclasses, _transformers, _weights, _wrappers
from tensorbus.torch._models._slots import Slots, Store, join, listed

Tensors = dict[str, torch.Tensor]
Notes = dict[str, Mapping[str, Any]]


class Fit:
    """`tensors` and `notes` have the module's keys and paths."""

    def __init__(self, slots: Slots, tensors: Tensors, notes: Notes, subclasses: Mapping[str, str]) -> None:
        self._slots, self.notes, self.subclasses = slots, notes, subclasses
        self.tensors = self._with_ties(tensors)
        self.late_attributes = self._late_attributes()
        self.stale_caches = self._stale_caches()
        self.faults = {fault: keys for fault, keys in self._faults().items() if keys}

    def _with_ties(self, tensors: Tensors) -> Tensors:
        """A file may have a tied weight under one of its keys only."""
        slots = self._slots.tensors.items()
        by_slot = {id(slot.tensor): tensors[key] for key, slot in slots if key in tensors}
        return {key: by_slot[id(slot.tensor)] for key, slot in slots if id(slot.tensor) in by_slot} | tensors

    def _late_attributes(self) -> dict[str, Store]:
        """Tensors that the sender got after its constructor, such as a cache, and how to set each."""
        return {
            join(path, key): functools.partial(setattr, part, key)
            for path, part in self._slots.modules.items()
            for key in self.notes.get(path, {}).get("set", ())
            if getattr(part, key, None) is None
        }

    def _stale_caches(self) -> set[str]:
        """The module has filled them, perhaps from its old weights, and the sender's were None."""
        return {
            join(path, key)
            for path, part in self._slots.modules.items()
            for key in _private.buffers_and_attributes_of(part)
            if (slot := self._slots.tensors.get(join(path, key)))
            and not slot.is_saved
            and not slot.tensor.is_meta
            if self.notes and join(path, key) not in self.tensors
            if key in self.notes[path].get("unset", ()) or getattr(type(part), key, True) is None
        }

    def _faults(self) -> dict[str, list[str]]:
        slots, tensors = self._slots, self.tensors
        # A state dict has only what is saved, so a module keeps the rest, if that has data.
        absent = {
            key: slot
            for key, slot in slots.tensors.items()
            if key not in tensors and key not in self.stale_caches
            if self.notes or slot.is_saved or slot.tensor.is_meta
        }
        pairs = [
            (key, tensors[key], slot.tensor)
            for key, slot in slots.tensors.items()
            if key in tensors and not torch.nn.parameter.is_lazy(slot.tensor)
        ]
        own_subclasses = {key: _subclasses.describe(item) for key, item in slots.subclasses.items()}
        return {
            "missing": [repr(key) for key, slot in absent.items() if slot.is_saved],
            "missing, and in no state dict": [repr(key) for key, slot in absent.items() if not slot.is_saved],
            "missing extra state, which only put_module stores": [
                repr(join(path, _weights.EXTRA_STATE))
                for path, part in slots.modules.items()
                if _weights.has_extra_state(part) and _weights.EXTRA_STATE not in self.notes.get(path, {})
            ],
            "unexpected": [
                repr(key) for key in tensors if key not in slots.tensors and key not in self.late_attributes
            ],
            "wrongly shaped": [
                f"{key!r} is {tuple(new.shape)} and the module's {tuple(own.shape)}"
                for key, new, own in pairs
                if new.shape != own.shape
            ],
            "without data": [repr(key) for key, tensor in tensors.items() if tensor.is_meta],
            "of a subclass of Tensor, or with settings, that the module's lacks": [
                f"{key!r} is a {text}"
                for key, text in self.subclasses.items()
                if own_subclasses.get(key) != text
            ],
            "not as DistributedDataParallel needs them, so attach before you wrap the module": [
                f"{key!r} is {new.dtype} on {new.device}"
                for key, new, own in pairs
                if id(own) in slots.synchronized and (new.dtype, new.device) != (own.dtype, own.device)
            ],
        }


def _fit_of_module(state: _weights.State, slots: Slots) -> Fit:
    """A part that the sender lacked, such as a head, takes the mode of the whole."""
    module, whole = slots.modules[""], _weights.main_note(state)
    sent, lacked = (
        _wrappers.plain_keys(getattr(state, METADATA), slots.modules),
        {"training": whole["training"]},
    )
    notes = {
        path: next((sent[s] for s in _transformers.spellings(path, module) if s in sent), lacked)
        for path in slots.modules
    }
    tensors = _transformers.with_or_without_head(
        _wrappers.plain_keys(state, slots.tensors), module, slots.tensors
    )
    subclasses = _transformers.with_or_without_head(
        whole.get(_weights.SUBCLASSES, {}), module, slots.subclasses
    )
    return Fit(slots, tensors, notes, subclasses)


def _fit_of_checkpoint(state: _weights.State, slots: Slots) -> Fit:
    """A file's keys may need converting even where they seem to fit. Those of a live state dict do not."""
    tensors = _wrappers.plain_keys(state, slots.tensors)
    plain = Fit(slots, tensors, {}, {})
    is_live = hasattr(state, METADATA) and not plain.faults
    if (
        is_live
        or "without data" in plain.faults
        or not isinstance(slots.modules[""], _transformers.base_class())
    ):
        return plain
    try:
        converted = Fit(slots, _checkpoints.converted(tensors, slots), {}, {})
    except Exception as error:
        if plain.faults:
            plain.faults["and transformers cannot convert it"] = [repr(error)]
        return plain
    # A module that was changed after its constructor may fit only as it is.
    return plain if converted.faults and not plain.faults else converted


def fit_of(name: str, value: object, slots: Slots) -> Fit:
    """Raises InvalidArgument with the faults."""
    if not isinstance(value, Mapping) or not all(
        isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in value.items()
    ):
        raise InvalidArgument(f"the value named {name!r} is not a dict from keys to tensors")
    fit = _fit_of_module(value, slots) if _weights.main_note(value) else _fit_of_checkpoint(value, slots)
    if lines := [f"\n  {fault}: {listed(keys)}" for fault, keys in fit.faults.items()]:
        raise InvalidArgument(f"{name!r} does not fit the module, which is unchanged:{''.join(lines)}")
    return fit
