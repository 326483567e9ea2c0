"""Work that is not lost with its worker."""

from typing import Any

from tensorbus import _native


class Job:
    """A value on loan from its channel. Get one from `Channel.lease`, and use it in a `with` block.

    It goes back to the front of the queue if the block raises, if the process dies, and if it is dropped
    unfinished. Its tensors are shared, so the next attempt sees what this one wrote to them.
    """

    def __init__(self, lease: _native.Lease, value: Any) -> None:
        self._lease: _native.Lease | None = lease
        self.value = value
        self.attempt = lease.attempt()
        """From 1."""

    def done(self) -> None:
        """Ends the lease, as the end of the block does."""
        if lease := self._lease:
            lease.done()
        self._lease = None

    def fail(self) -> None:
        """Ends this attempt, as an exception in the block does."""
        if lease := self._lease:
            lease.fail()
        self._lease = None

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.done() if kind is None else self.fail()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a job belongs to its process. Pass its value.")

    def __repr__(self) -> str:
        return f"<tensorbus.Job, attempt {self.attempt}>"
