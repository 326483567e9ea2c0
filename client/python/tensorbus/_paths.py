"""Says where in a value a fault lies."""

from tensorbus._errors import Error

_MOST_STEPS = 8


class FaultAt(Exception):
    """Carries an error up through a value, and gathers the keys on the way."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause
        self.keys: list[object] = []

    @classmethod
    def under(cls, key: object, error: Exception) -> "FaultAt":
        fault = error if isinstance(error, FaultAt) else cls(error)
        fault.keys.append(key)
        return fault


def with_path(verb: str, error: Exception, otherwise: type[Exception]) -> Exception:
    """The error to raise for a fault. It is an `otherwise` unless it was one of ours or a TypeError."""
    cause, keys = (error.cause, error.keys[::-1]) if isinstance(error, FaultAt) else (error, [])
    path = "".join(f"[{key!r:.100}]" for key in keys[:_MOST_STEPS]) + "..." * (len(keys) > _MOST_STEPS)
    message = f"cannot {verb} value{path}: {cause}"
    if isinstance(cause, Error) or type(cause) is TypeError:
        return type(cause)(message).with_traceback(None)
    located = otherwise(message)
    located.__cause__ = cause
    return located
