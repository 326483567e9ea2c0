"""Real brokers and real processes."""

import asyncio
import contextlib
import ctypes
import json
import multiprocessing
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import tensorbus

MIB = 1 << 20
PATIENCE = 60
PIDFD_OPEN = 434
EXAMPLES = Path(__file__).parents[2] / "examples"
START_METHODS = ["fork", "spawn", "forkserver"]


class Broker:
    def __init__(self, socket, quota, prefix=()):
        self.socket = socket
        command = [*prefix, "tensorbusd", "--socket", socket, "--quota", quota]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self._await_listening()

    def _await_listening(self):
        self.greeting = next(line for line in self.process.stderr if "listening at" in line)
        self.pid = int(re.search(r" as pid (\d+)", self.greeting)[1])

    def crash(self):
        """The keeper starts another."""
        os.kill(self.pid, signal.SIGKILL)
        self._await_listening()

    @contextlib.contextmanager
    def stopped(self):
        os.kill(self.pid, signal.SIGSTOP)
        try:
            stat = Path(f"/proc/{self.pid}/stat")
            assert eventually(lambda: ") T " in stat.read_text())
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def upgrade(self):
        self.process.send_signal(signal.SIGHUP)
        self._await_listening()

    def kill(self):
        """The keeper too, so that nothing is left."""
        if self.process.poll() is None:
            child = ctypes.CDLL(None).syscall(PIDFD_OPEN, self.pid, 0)  # conda's Python has no os.pidfd_open.
            self.process.kill()
            self.process.wait()
            assert select.select([child], [], [], PATIENCE)[0]
            os.close(child)
        self.process.stderr.close()


class Child:
    """Runs a function in a forked process. Its result comes by plain pickle, never by the bus."""

    def __init__(self, function):
        self._results, sender = multiprocessing.Pipe(duplex=False)

        def run():
            try:
                sender.send_bytes(pickle.dumps((function(), None)))
            except BaseException:
                sender.send_bytes(pickle.dumps((None, traceback.format_exc())))

        self.process = multiprocessing.get_context("fork").Process(target=run)
        self.process.start()
        sender.close()

    def result(self):
        assert self._results.poll(PATIENCE), "the child hangs"
        result, failure = pickle.loads(self._results.recv_bytes())
        self.process.join()
        assert failure is None, failure
        assert self.process.exitcode == 0
        return result

    def kill(self):
        self.process.kill()
        self.process.join()


def eventually(condition):
    """For a state that announces itself with no event."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def becomes_empty(bus):
    return eventually(lambda: not any(bus.stats()[count] for count in ("storages", "tickets", "live_bytes")))


def await_sleep(thread_id):
    """Returns once the thread, or the process's first thread, is asleep."""
    stat = Path(f"/proc/{thread_id}/stat")
    assert eventually(lambda: stat.read_text().rpartition(")")[2].split()[0] == "S")


def start_python(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_python(source, *arguments):
    """The output of a program that must succeed, and write no error."""
    with start_python(source, *arguments) as program:
        try:
            output, errors = program.communicate(timeout=2 * PATIENCE)
        finally:
            program.kill()
    assert (program.returncode, errors) == (0, ""), errors
    return output


def command_line(*words):
    """What `tensorbus`, which must succeed, writes to stderr."""
    finished = subprocess.run(["tensorbus", *words], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stderr


def report_of(*words):
    """What `tensorbus` prints with --json."""
    return json.loads(subprocess.run(["tensorbus", *words, "--json"], capture_output=True, check=True).stdout)


def members_of(name):
    return [member for entry in report_of("ls") if entry["name"] == name for member in entry["members"]]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def memory_of(pid, field):
    """A field of smaps_rollup, in bytes."""
    return int(re.search(rf"^{field}: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[1]) << 10


def on_bus(tensor):
    return tensorbus.storage_id(tensor) is not None
