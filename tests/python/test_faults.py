"""Each system call of allocation and descriptor passing fails in turn, in a client and in the broker."""

import contextlib
import itertools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorbus
from support import eventually

IN_A_CLIENT = {
    "socket": "EMFILE",
    "connect": "ENOMEM",
    "socketpair": "EMFILE",
    "eventfd2": "EMFILE",
    "memfd_create": "EMFILE",
    "ftruncate": "ENOMEM",
    "fcntl": "ENOMEM",
    "fstatfs": "ENOMEM",
    "mmap": "ENOMEM",
    "madvise": "ENOMEM",
    "sendmsg": "ETOOMANYREFS",
    "recvmsg": "ENOMEM",
}
IN_THE_BROKER = {
    "accept4": "EMFILE",
    "getsockopt": "ENOMEM",
    "fcntl": "ENOMEM",
    "fstatfs": "ENOMEM",
    "sendmsg": "ETOOMANYREFS",
    "sendmmsg": "ETOOMANYREFS",
    "recvmsg": "ENOMEM",
    "recvmmsg": "ENOMEM",
}
NAMES_A_CAUSE = (
    r"^ok$|^cannot .+: \w|out of file descriptors|may not use"
    r"|a segment must be|a mark must be|other than a Unix stream"
)


@contextlib.contextmanager
def failing(pid, call, error, turn, trace):
    command = [
        "strace",
        "-p",
        str(pid),
        "-o",
        trace,
        "-e",
        f"trace={call}",
        "-e",
        f"inject={call}:error={error}:when={turn}",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        if "attached" not in (answer := tracer.stderr.readline()):
            pytest.skip(answer)
        try:
            yield
        finally:
            tracer.terminate()


@pytest.mark.parametrize(
    ("side", "call", "error"),
    [("client", *fault) for fault in IN_A_CLIENT.items()]
    + [("broker", *fault) for fault in IN_THE_BROKER.items()],
)
def test_a_failure_is_a_clear_error_and_nothing_leaks(bus, broker, tmp_path, side, call, error):
    bus.put("theirs", np.full(64, 2, np.uint8))
    with subprocess.Popen(
        "use_every_route", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as client:

        def attempt():
            print(file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        def footprint():
            stats = bus.stats()
            descriptors = [
                len(os.listdir(f"/proc/{pid}/fd")) for pid in (client.pid, broker.pid, broker.process.pid)
            ]
            mappings = Path(f"/proc/{client.pid}/maps").read_text().count("/memfd:tensorbus")
            return (
                descriptors,
                mappings,
                [stats[key] for key in ("clients", "storages", "segments", "reserved_bytes")],
            )

        assert client.stdout.readline() == "ready\n"
        before = footprint()
        for turn in itertools.count(1):
            with failing(
                client.pid if side == "client" else broker.pid, call, error, turn, tmp_path / "trace"
            ):
                outcome = attempt()
            assert re.search(NAMES_A_CAUSE, outcome), turn
            with contextlib.suppress(tensorbus.NotFound):
                bus.delete("sealed")
            assert eventually(lambda: footprint() == before), (turn, outcome, footprint(), before)
            if "INJECTED" not in (tmp_path / "trace").read_text():
                break
        assert (turn > 1, outcome) == (True, "ok")
        client.stdin.close()
