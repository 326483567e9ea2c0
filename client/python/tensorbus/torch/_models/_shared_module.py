"""One copy of a module's weights for every process."""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any, cast

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from tensorbus import _arguments, _link, _making, _native
from tensorbus._bus import Bus
from tensorbus._codec import _trees
from tensorbus._codec._decode import decode
from tensorbus._errors import Error, InvalidArgument, PermissionDenied
from tensorbus._making import Made
from tensorbus.torch._models import (
    _giving,
    _likeness,
    _skeletons,
    _snapshots,
    _structures,
    _weights,
    _wrappers,
)
from tensorbus.torch._models._cache import CacheFile
from tensorbus.torch._models._modules import AnyModule, checked
from tensorbus.torch._models._slots import Slots, check_nothing_hides_on_meta

# In the main note: it is what `build` gave, so building it anew undoes no update.
_IS_BUILT = "is_built"


def _state_of(value: _native.Value) -> Any:
    return decode(value, _native.Framework.TORCH)


def _is_built(state: object) -> bool:
    return _IS_BUILT in _weights.main_note(state)


def _storages_of(value: _native.Value) -> list[_native.Storage]:
    leaves = _trees.leaves_of(decode(value, _native.Framework.NONE))
    return [leaf.storage for leaf in leaves if isinstance(leaf, _native.Tensor)]


class _Call:
    """Takes the module from the bus, or else from the cache, or else from `build`."""

    def __init__(
        self,
        bus: _native.Bus,
        name: str,
        tag: str,
        build: Callable[[], Module],
        skeleton: Callable[[], Module] | None,
        file: CacheFile | None,
        seconds: float,
    ) -> None:
        self._bus, self._name, self._tag, self._file = bus, name, tag, file
        self._build, self._skeleton = build, skeleton
        self._deadline = time.monotonic() + seconds
        self._folder = os.fsencode(file.folder) if file else b""
        self._must_save = False
        # The snapshot that this call has built, and the module that it has made of that.
        self._built: tuple[_native.Value, Module] | None = None

    def run(self) -> Module:
        version, stored = self._get_or_create(self._make)
        while not self._built and self._is_outdated(state := _state_of(stored)):
            # The quota may have room for only one of the two.
            del stored, state
            version, stored = self._get_or_create(self._make, version)
        kept = self._keep_in(self._file, version, stored) if self._file else stored
        if self._built and _storages_of(self._built[0]) == _storages_of(kept):
            return self._built[1]
        return self._module_of(state if kept is stored and not self._built else _state_of(kept))

    def _get_or_create(self, make: Callable[[], Made], newer_than: int = 0) -> tuple[int, _native.Value]:
        seconds = self._deadline - time.monotonic()
        return _making.get_or_create(self._bus, self._name, make, self._tag, True, seconds, newer_than)

    def _is_outdated(self, state: object) -> bool:
        """Whether it is a build that lacks the structure which this call needs."""
        if self._skeleton or not _is_built(state):
            return False
        return _structures.usable_pickle(state, self._name, self._tag) is None

    def _make(self) -> Made:
        return self._from_cache() or self._from_build()

    def _from_cache(self) -> Made | None:
        if not self._file or not self._file.path.exists():
            return None
        try:
            value = self._file.read(self._bus, self._tag)
        except InvalidArgument as error:
            return self._pass_over(self._file, error)
        state = _state_of(value)
        try:
            if not _weights.main_note(state):
                return self._pass_over(self._file, "it has no module")
            if self._is_outdated(state):
                return None
        except PermissionDenied as error:
            return self._pass_over(self._file, error)
        return Made(_snapshots.on_their_devices(self._bus, value, state), _is_built(state), self._folder)

    def _pass_over(self, file: CacheFile, reason: object) -> Made | None:
        message = f"building {self._name!r} anew, in place of {str(file.path)!r}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None

    def _from_build(self) -> Made:
        built = checked(self._build(), "the result of build()")
        if any(isinstance(layer, DistributedDataParallel) for layer in _wrappers.layers_of(built)):
            raise InvalidArgument("build() runs in one process, so wrap the result of shared_module for DDP")
        if self._skeleton:
            module = self._on_meta(self._skeleton)
            _likeness.check_classes(self._name, built, module)
        slots = Slots(built)
        state = _weights.take(slots)
        _weights.main_note(state)[_IS_BUILT] = True
        if not self._skeleton:
            _structures.add(state, slots, self._name, self._tag)
        snapshot = _snapshots.with_room(lambda: _snapshots.seal(self._bus, state))
        # The builder gets its module as the others will, so a fault shows before anything is put.
        if self._skeleton:
            _likeness.check_plain_data(self._name, built, self._fill(module, _state_of(snapshot)))
        else:
            module = self._module_of(_state_of(snapshot))
        self._built, self._must_save = (snapshot, module), True
        return Made(snapshot, True, self._folder)

    def _keep_in(self, file: CacheFile, version: int, stored: _native.Value) -> _native.Value:
        """The file is written once the name is put, so that no other worker waits for the disk."""
        known = self._bus.describe(self._name)
        # Whoever put it knew of no cache. A build does not replace a file, which may have an update.
        if known and not known.cache and not (known.evictable and file.path.exists()):
            adopted = Made(stored, known.evictable, self._folder)
            version, stored = self._get_or_create(lambda: adopted, version)
            self._must_save = True
        if self._must_save:
            try:
                file.folder.mkdir(parents=True, exist_ok=True)
                with file.locked():
                    known = self._bus.describe(self._name)
                    if known and known.version == version:
                        file.write(stored, self._tag)
            except (Error, OSError) as error:
                warnings.warn(
                    f"{self._name!r} is shared, but not cached: {error}", RuntimeWarning, stacklevel=1
                )
        return stored

    def _module_of(self, state: object) -> Module:
        if not _weights.main_note(state):
            raise InvalidArgument(
                f"the value named {self._name!r} is not from put_module, so it has no train or eval mode. "
                "Use attach() for it, or give a new tag to build anew."
            )
        if self._skeleton:
            return self._fill(self._on_meta(self._skeleton), state)
        if pickled := _structures.usable_pickle(state, self._name, self._tag):
            return _structures.load(pickled, state, self._name)
        # It is an update, whose weights must stay. What `build` gives serves as the skeleton.
        return self._fill(checked(self._build(), "the result of build()"), state)

    @staticmethod
    def _on_meta(skeleton: Callable[[], Module]) -> Module:
        return checked(_skeletons.run(skeleton), "the result of skeleton()")

    def _fill(self, module: Module, state: object) -> Module:
        _giving.give(module, self._name, state)
        # A closure may still have a tensor that was replaced.
        check_nothing_hides_on_meta(_wrappers.unwrapped(module))
        return module


def shared_module(
    name: str,
    build: Callable[[], AnyModule],
    *,
    tag: str | None = None,
    skeleton: Callable[[], AnyModule] | None = None,
    cache: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    bus: Bus | None = None,
) -> AnyModule:
    """A module whose weights all processes share, readonly, under `name`.

    The first process to ask runs `build()` and puts the result, and every caller gets the same model. If the
    builder fails or dies, a waiter takes over, and `timeout` bounds the wait. When the quota is short, a name
    that no process uses may be evicted, and is then built again.

    `tag` must be given, and must change whenever `build` would give another model: weights that were made
    under another tag are built anew.

    The rest of the module travels as a pickle, which is signed with this user's key. One that another key has
    signed raises PermissionDenied. With `skeleton`, nothing is unpickled: each caller runs that on the meta
    device, and attaches. If it would differ from the built module, that raises InvalidArgument.

    With `cache`, the builder also saves the name in that folder, and a caller that finds the name missing
    loads it from there.
    """
    for what, function in ("build", build), ("skeleton", build if skeleton is None else skeleton):
        if isinstance(function, Module) or not callable(function):
            raise TypeError(f"{what} must be a function that returns a module, not {type(function).__name__}")
    name, tag = _arguments.text(name, "name"), _arguments.required_tag(tag, "shared_module")
    file = None if cache is None else CacheFile(_arguments.path(cache, "cache"), name)
    call = _Call(_link.chosen_bus(bus), name, tag, build, skeleton, file, _arguments.seconds(timeout))
    return cast(AnyModule, call.run())
