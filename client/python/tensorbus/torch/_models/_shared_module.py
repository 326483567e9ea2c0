"""One copy of a module's weights for every process."""

import contextlib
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
    _whole_modules,
    _wrappers,
)
from tensorbus.torch._models._cache import CacheFile
from tensorbus.torch._models._modules import AnyModule, checked
from tensorbus.torch._models._slots import Slots, check_nothing_hides_on_meta


def _state_of(value: _native.Value) -> Any:
    return decode(value, _native.Framework.TORCH)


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
        # The snapshot that this call has built, and the module that it has made of that.
        self._built: tuple[_native.Value, Module] | None = None
        self.warnings: list[str] = []

    def run(self) -> Module:
        version, stored = self._get_or_create(self._make)
        while not self._built and self._lacks_structure(state := _state_of(stored)) and self._is_a_build():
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

    def _lacks_structure(self, state: object) -> bool:
        return not self._skeleton and _structures.usable_pickle(state, self._name, self._tag) is None

    def _is_a_build(self) -> bool:
        """Only then does building the name anew undo no update."""
        known = self._bus.describe(self._name)
        return known is None or known.evictable

    def _make(self) -> Made:
        if made := self._from_cache():
            return made
        known = self._bus.describe(self._name)
        if known and known.version and known.tag is None:
            self.warnings.append(
                f"{self._name!r} was put with no tag, so it is replaced by a build for {self._tag!r}"
            )
        # A name that was cached stays so, or its next update would not reach the file.
        folder = known.cache if known and known.tag == self._tag else b""
        return Made(self._from_build(), True, os.fsencode(self._file.folder) if self._file else folder)

    def _from_cache(self) -> Made | None:
        if not self._file or not self._file.path.exists():
            return None
        try:
            value, is_built = self._file.read(self._bus, self._tag)
            state = _state_of(value)
            if not _weights.main_note(state):
                raise InvalidArgument("it has no module")
        except InvalidArgument as error:
            self._pass_over(self._file, error)
            return None
        try:
            if is_built and self._lacks_structure(state):
                return None
        except PermissionDenied:
            self._pass_over(self._file, "its structure was not signed with this user's key")
            return None
        return Made(
            _snapshots.on_their_devices(self._bus, value, state), is_built, os.fsencode(self._file.folder)
        )

    def _pass_over(self, file: CacheFile, reason: object) -> None:
        self.warnings.append(f"{self._name!r} is built anew, in place of {str(file.path)!r}: {reason}")

    def _from_build(self) -> _native.Value:
        built = checked(self._build(), "the result of build()")
        if any(isinstance(layer, DistributedDataParallel) for layer in _wrappers.layers_of(built)):
            raise InvalidArgument("build() runs in one process, so wrap the result of shared_module for DDP")
        if self._skeleton:
            module = self._on_meta(self._skeleton)
            _likeness.check_classes(self._name, built, module)
        slots = Slots(built)
        state = _weights.take(slots)
        if not self._skeleton:
            _structures.add(state, slots, self._name, self._tag)
        snapshot = _snapshots.with_room(lambda: _snapshots.seal(self._bus, state))
        # The builder gets its module as the others will, so a fault shows before anything is put.
        if self._skeleton:
            _likeness.check_plain_data(self._name, built, self._fill(module, _state_of(snapshot)))
        else:
            own = _state_of(snapshot)
            module = _structures.load(
                _structures.usable_pickle(own, self._name, self._tag) or b"", own, self._name
            )
        self._built = snapshot, module
        return snapshot

    def _keep_in(self, file: CacheFile, version: int, stored: _native.Value) -> _native.Value:
        """The file is written once the name is put, so that no other worker waits for the disk."""
        known = self._bus.describe(self._name)
        if not known or known.version != version:
            return stored
        if file.is_apart_from(known.cache):
            self.warnings.append(
                f"{self._name!r} is cached in {os.fsdecode(known.cache)!r}, and not in {str(file.folder)!r}"
            )
            return stored
        # A caller that knew of no cache has built it, and the file may have an update.
        if not known.cache and known.evictable and (made := self._from_cache()):
            return self._get_or_create(lambda: made, version)[1]
        is_due = bool(self._built) or not known.cache
        if is_due or not file.path.exists():
            try:
                file.make_folder()
                with contextlib.suppress(BlockingIOError), file.locked(waits=is_due):
                    return self._save(file, version, stored)
            except (Error, OSError) as error:
                self.warnings.append(f"{self._name!r} is shared, but not cached: {error}")
        return stored

    def _save(self, file: CacheFile, version: int, stored: _native.Value) -> _native.Value:
        """Under the lock. An update may have come before that."""
        known = self._bus.describe(self._name)
        if not known or known.version != version:
            return stored
        file.write(stored, self._tag, is_built=known.evictable)
        if known.cache:
            return stored
        cached = Made(stored, known.evictable, os.fsencode(file.folder))
        return self._get_or_create(lambda: cached, version)[1]

    def _module_of(self, state: object) -> Module:
        if not _weights.main_note(state):
            raise InvalidArgument(
                f"the value named {self._name!r} is not from put_module, so it has no train or eval mode. "
                "Use attach() for it, or give a new tag to build anew."
            )
        if self._skeleton:
            return self._fill(self._on_meta(self._skeleton), state)
        if pickled := _structures.usable_pickle(state, self._name, self._tag):
            try:
                return _structures.load(pickled, state, self._name)
            except InvalidArgument as error:
                if self._is_a_build():
                    raise
                self.warnings.append(f"build() is run in place of the update's structure, since {error}")
        # It is an update, whose weights must stay. What `build` gives serves as the skeleton.
        module = checked(self._build(), "the result of build()")
        _whole_modules.note(module, _structures.other_tensors_in(module))
        return self._fill(module, state)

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
    module = call.run()
    for warning in call.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return cast(AnyModule, module)
