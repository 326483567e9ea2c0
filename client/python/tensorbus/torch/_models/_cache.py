"""The file in which a name outlasts its broker."""

import contextlib
import fcntl
import hashlib
import json
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from tensorbus import _native
from tensorbus._errors import InvalidArgument, Unavailable
from tensorbus.torch._models import _snapshots

_TAG, _ORIGIN, _BUILD = "tensorbus.tag", "tensorbus.origin", "build"


class CacheFile:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        # The digest tells long names apart. It also keeps any other file safe from a folder and a name that
        # came from the bus.
        digest = hashlib.sha256(name.encode()).hexdigest()[:12]
        self.path = folder / f"{urllib.parse.quote(name, safe='')[:100]}-{digest}.safetensors"

    def read(self, bus: _native.Bus, tag: str) -> tuple[_native.Value, bool]:
        """Also says whether it is a build. Raises InvalidArgument if it is damaged or has another tag."""
        file = _native.WeightsFile(self.path)
        is_built = file.metadata(_ORIGIN) == _BUILD
        # The header repeats the tag, so that a file of no use takes no quota and evicts nothing.
        if (its_tag := file.metadata(_TAG)) in (tag, None):
            value, its_tag = _snapshots.with_room(lambda: file.read(bus))
        if its_tag != tag:
            raise InvalidArgument(
                f"it has {'a build' if is_built else 'an update'} with the tag {its_tag!r}, not {tag!r}"
            )
        return value, is_built

    def is_apart_from(self, folder: bytes) -> bool:
        """Whether that folder is certainly another. One that cannot be seen may be a mount of this one."""
        return os.path.isdir(folder) and not (
            self.folder.is_dir() and self.folder.samefile(os.fsdecode(folder))
        )

    def make_folder(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise InvalidArgument(f"{str(self.folder)!r} is not a folder")
        self.folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def locked(self, *, waits: bool = True) -> Iterator[None]:
        """Whoever writes the file holds this until the bus has the same version, so the two never cross."""
        try:
            folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise Unavailable(
                f"cannot open the name's cache: {error}. Make that folder, or pass cache=."
            ) from None
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            yield
        finally:
            # Closing would not do while a forked child has the descriptor too.
            fcntl.flock(folder, fcntl.LOCK_UN)
            os.close(folder)

    def write(self, value: _native.Value, tag: str | None, *, is_built: bool) -> None:
        metadata = {_TAG: tag or "", _ORIGIN: _BUILD if is_built else "update"}
        _native.write_file(self.path, value, tag, json.dumps(metadata))
