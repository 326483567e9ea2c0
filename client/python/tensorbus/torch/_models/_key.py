"""The secret with which this user signs the structures of modules."""

import codecs
import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from tensorbus._errors import InvalidArgument, PermissionDenied

_LEAST_BYTES = 32


def path() -> Path:
    if chosen := os.environ.get("TENSORBUS_KEY_FILE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "tensorbus", "key")


def read() -> bytes:
    """Raises OSError if there is none. An editor's line end or byte order mark is no part of it."""
    with path().open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid not in (os.geteuid(), 0) or status.st_mode & 0o077:
            raise PermissionDenied(
                f"the key {str(path())!r} is not this user's alone, so others could sign with it. Make it "
                "yours, with mode 0600."
            )
        key = file.read().removeprefix(codecs.BOM_UTF8).strip()
    if len(key) < _LEAST_BYTES:
        raise InvalidArgument(
            f"the key {str(path())!r} has {len(key)} bytes, and needs {_LEAST_BYTES}. "
            "Delete it to get a new one."
        )
    return key


def read_or_make() -> bytes:
    """Of processes that race, one makes it, and no other sees it half written."""
    if not path().exists():
        path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path().parent) as draft:
            print(secrets.token_hex(_LEAST_BYTES), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path())
    return read()
