"""Says where in a value a fault lies."""

from tensorbus._errors import Error, InvalidArgument

_MOST_STEPS = 8


def with_path(verb: str, keys: list[object], cause: Exception) -> Exception:
    """The error to raise for a fault. It is an InvalidArgument unless it was one of ours or a TypeError."""
    path = "".join(f"[{key!r:.100}]" for key in keys[:_MOST_STEPS]) + "..." * (len(keys) > _MOST_STEPS)
    message = f"cannot {verb} value{path}: {cause}"
    is_ours = isinstance(cause, Error) or type(cause) is TypeError
    located = type(cause)(message) if is_ours else InvalidArgument(message)
    located.__cause__ = None if is_ours else cause
    return located
