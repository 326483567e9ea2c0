"""A small job works under the limits that clusters and real-time programs set, and its memory comes back."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import tensorbus
from support import MIB, PATIENCE, Broker, eventually, run_python, start_python

JOB = """
import ctypes, resource, numpy, tensorbus
def limit(kind, value): resource.setrlimit(kind, (value, value))
def used(): return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
{}
bus = tensorbus.connect()
jobs = bus.channel("jobs")
for number in range(12):
    jobs.send(numpy.full(4 << 20, number, "uint8"))
assert [int(jobs.recv()[-1]) for _ in range(12)] == list(range(12))
assert bus.get("theirs")[0] == 0
print("done", flush=True)
bus.get("end", 60)
"""
LIMITS = {
    "file size": "limit(resource.RLIMIT_FSIZE, 10 << 20)",
    "address space": "limit(resource.RLIMIT_AS, used() + (400 << 20))",
    "mlockall": "assert ctypes.CDLL(None).mlockall(3) == 0",
    "mlockall on fault": "assert ctypes.CDLL(None).mlockall(6) == 0",
}


def real_bytes(broker):
    files = [path for path in Path(f"/proc/{broker.process.pid}/fd").iterdir() if path.exists()]
    return sum(path.stat().st_blocks * 512 for path in files if "memfd:tensorbus" in str(path.readlink()))


@pytest.mark.parametrize("limit", LIMITS)
def test_a_client_under_a_limit(bus, broker, limit):
    if "mlockall" in limit and os.geteuid() != 0:
        pytest.skip("it needs the right to lock memory")
    bus.put("theirs", bus.zeros(8, "uint8").numpy())
    with start_python(JOB.format(LIMITS[limit])) as job:
        assert job.stdout.readline() == "done\n", job.stderr.read()
        assert eventually(lambda: max(bus.stats()["reserved_bytes"], real_bytes(broker)) <= 4 * MIB)
        bus.put("end", 0)
        assert job.wait(PATIENCE) == 0


def test_mappings_that_are_no_longer_used_make_way_under_a_limit_on_the_address_space(bus):
    job = JOB.partition("jobs =")[0].format(LIMITS["address space"])
    job += "import sys; print([int(bus.redeem(ticket)[-1]) for ticket in sys.argv[1:]])"
    tickets = []
    for number in range(6):
        bus.put("sealed", np.full(150 * MIB, number, "uint8"), readonly=True)
        # The ticket's second use keeps its segment in being.
        tickets.append(bus.ticket(bus.get("sealed"), uses=2))
    assert run_python(job, *tickets) == "[0, 1, 2, 3, 4, 5]\n"


@pytest.mark.parametrize("last", ["bus.empty(size, 'uint8')", "bus.get('theirs')"])
def test_a_process_gives_up_its_own_empty_segments_under_a_limit_on_the_address_space(bus, last):
    bus.put("theirs", np.zeros(250 * MIB, "uint8"))
    job = JOB.partition("jobs =")[0].format(LIMITS["address space"])
    job += f"""
for size in 80 << 20, 160 << 20:
    bus.cancel(bus.ticket(bus.empty(size, "uint8")))
size = 250 << 20
print({last}.shape[0] >> 20)
try:
    bus.empty(500 << 20, "uint8")
except tensorbus.OutOfMemory as error:
    print(error)
"""
    assert re.match(r"250\ncannot find 500 MiB .*ulimit -v", run_python(job))


def test_a_journal_larger_than_the_limit_on_file_size_outlasts_a_crash(broker):
    limited = Broker(broker.socket + "2", "64MiB", ["prlimit", f"--fsize={10 * MIB}"])
    try:
        with tensorbus.connect(limited.socket) as bus, bus.channel("jobs") as jobs:
            for number in range(8):
                jobs.send(bytes([number]) * (4 * MIB))
            limited.crash()
            limited.upgrade()
            assert [jobs.recv(0)[-1] for _ in range(8)] == list(range(8))
    finally:
        limited.kill()
