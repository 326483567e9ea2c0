"""Says where in a value a fault lies."""

from collections.abc import Callable

from tensorbus._errors import Error, InvalidArgument

_MOST_STEPS = 8


def locate_fault(verb: str, walk: Callable[[list[object]], object], root: str = "value") -> Exception | None:
    """Repeats a walk that failed, and gives the error to raise. `walk` leaves the keys that lead to a fault.

    None if it passes this time. Then the value was not at fault: a signal handler raised, for example.
    """
    keys: list[object] = []
    try:
        walk(keys)
    except Exception as cause:
        path = "".join(f"[{key!r:.100}]" for key in keys[:_MOST_STEPS]) + "..." * (len(keys) > _MOST_STEPS)
        return _restate(f"cannot {verb} {root}{path}: {cause}", cause)
    return None


def _restate(message: str, cause: Exception) -> Exception:
    """An InvalidArgument, unless the cause was one of ours or a TypeError."""
    is_ours = isinstance(cause, Error) or type(cause) is TypeError
    error = type(cause)(message) if is_ours else InvalidArgument(message)
    error.__cause__ = None if is_ours else cause
    return error
