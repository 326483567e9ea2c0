"""The file in which a name outlasts its broker."""

import contextlib
import fcntl
import hashlib
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from tensorbus import _native
from tensorbus._errors import InvalidArgument, Unavailable
from tensorbus.torch._models import _snapshots


class CacheFile:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        # The digest tells long names apart. It also keeps any other file safe from a folder and a name that
        # came from the bus.
        digest = hashlib.sha256(name.encode()).hexdigest()[:12]
        self.path = folder / f"{urllib.parse.quote(name, safe='')[:100]}-{digest}.safetensors"

    def read(self, bus: _native.Bus, tag: str) -> _native.Value:
        """Raises InvalidArgument if it is damaged or has another tag."""

        def read_if_tagged() -> _native.Value:
            value, its_tag = bus.read_file(self.path)
            if its_tag != tag:
                raise InvalidArgument(f"its tag is {its_tag!r}, not {tag!r}")
            return value

        return _snapshots.with_room(read_if_tagged)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Whoever writes the file holds this until the bus has the same version, so the two never cross."""
        try:
            folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise Unavailable(
                f"cannot open the name's cache: {error}. Make that folder, or pass cache=."
            ) from None
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            # Closing would not do while a forked child has the descriptor too.
            fcntl.flock(folder, fcntl.LOCK_UN)
            os.close(folder)

    def write(self, value: _native.Value, tag: str | None) -> None:
        _native.write_file(self.path, value, tag)
