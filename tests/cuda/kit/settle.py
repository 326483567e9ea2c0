"""Finds out what NVIDIA's documentation leaves open, and prints it as a Markdown table.

This process never loads the driver. It stands where the broker does.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from probes import REGISTER_READ_ONLY

CONTAINER = ["unshare", "--pid", "--ipc", "--mount-proc", "--fork", "--kill-child"]
CONTAINER += ["--map-root-user"] * (os.getuid() != 0)


class Probe(subprocess.Popen):
    """Each `next` gives one result. Leaving the `with` kills it."""

    def __init__(self, name, *arguments, prefix=(), descriptors=(), **environment):
        script = Path(__file__).with_name("probes.py")
        command = [*prefix, sys.executable, script, name, json.dumps(arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": descriptors}
        super().__init__(command, bufsize=0, env=os.environ | environment, **pipes)

    def __next__(self):
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write(b"\n")
        line = self.stdout.readline()
        return json.loads(line) if line else f"the process ends with status {self.wait()}"

    def __exit__(self, *failure):
        self.kill()
        super().__exit__(*failure)


def result_of(name, *arguments, **options):
    with Probe(name, *arguments, **options) as probe:
        return next(probe)


@contextlib.contextmanager
def orphaned_allocation():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        result = result_of("export_allocation", theirs.fileno(), descriptors=[theirs.fileno()])
        assert result == "exported", result
        (descriptor,) = socket.recv_fds(ours, 1, 1)[1]
    yield descriptor
    os.close(descriptor)


def nvidia_smi(query):
    return subprocess.getoutput(f"nvidia-smi --query-{query} --format=csv,noheader").replace("\n", "; ")


def creator_killed():
    with orphaned_allocation() as descriptor:
        yield "Persistence mode. If it is on, A settles less", nvidia_smi("gpu=persistence_mode")
        yield (
            "Other CUDA processes. If there are any, A settles less",
            nvidia_smi("compute-apps=pid") or "none",
        )
        # The driver may take its time to shut down a GPU that nobody uses.
        time.sleep(5)
        result = result_of("import_allocation", descriptor, descriptors=[descriptor])
        yield "An import after the creator was killed, with only a descriptor left", result


def exporter_killed():
    with Probe("export_block") as exporter, Probe("open_block", handle := next(exporter)) as reader:
        yield "A block while its exporter lives", next(reader)
        exporter.kill()
        exporter.wait()
        yield "That mapping after the exporter was killed", next(reader)
        yield "A new open then", result_of("open_block", handle)


def elsewhere():
    first, *others = result_of("gpus")
    places = {
        "in other PID and IPC namespaces": {"prefix": CONTAINER},
        "with only its GPU visible": {"CUDA_VISIBLE_DEVICES": first},
    }
    if others:
        places["with only another GPU visible"] = {"CUDA_VISIBLE_DEVICES": others[0]}
    with orphaned_allocation() as descriptor, Probe("export_block") as exporter:
        handle = next(exporter)
        for place, options in places.items():
            result = result_of("import_allocation", descriptor, descriptors=[descriptor], **options)
            yield f"An allocation {place}", result
            yield f"A block {place}", result_of("open_block", handle, **options)


def readonly():
    with Probe("write_to_readonly") as probe:
        yield "A write to a readonly mapping", next(probe)
        yield "A read after that", next(probe)


def descriptors():
    yield "An exported descriptor", result_of("examine_descriptors")


def with_torch():
    yield "`from_dlpack` and `set_` over an allocation", result_of("view_with_torch")
    result = result_of("allocate_in_a_pool", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    yield "A `MemPool` under expandable segments", result


def pinning():
    yield "Page-locking a sealed memfd", result_of("pin_sealed", 0)
    yield "The same with the read-only flag", result_of("pin_sealed", REGISTER_READ_ONLY)
    yield "Page-locked memory at a fork", result_of("pin_and_fork")


def graphs():
    yield "Dropping a bus tensor while a graph is captured", result_of("drop_during_a_capture")
    yield "A send that waits for its stream", result_of("wait_for_a_slow_stream")


def holder_killed():
    with (
        orphaned_allocation() as descriptor,
        Probe("reuse", descriptor, descriptors=[descriptor]) as owner,
        Probe("queue_writes", descriptor, descriptors=[descriptor]) as holder,
    ):
        assert (next(owner), next(holder)) == ("ready", "queued")
        holder.kill()
        holder.stdout.read()
        yield "Memory that is reused once a holder with queued writes was killed and hung up", next(owner)


if __name__ == "__main__":
    print("| | Question | Found |\n|---|---|---|")
    groups = [creator_killed, exporter_killed, elsewhere, readonly, descriptors, with_torch, pinning]
    for letter, group in zip("ABCDEFGHI", [*groups, graphs, holder_killed], strict=True):
        for question, found in group():
            print(f"| {letter} | {question} | {found} |", flush=True)
