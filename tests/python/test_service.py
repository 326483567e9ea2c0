"""tensorbusd as an operator meets it: variables, systemd, metrics, top and doctor."""

import contextlib
import json
import os
import pty
import pwd
import re
import select
import signal
import socket
import subprocess
import termios
import threading
import time
import urllib.request
from pathlib import Path
from shutil import which

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensorbus
from support import MIB, PATIENCE, Broker, eventually

UNITS = Path(__file__).parents[2] / "deploy/systemd"
AWKWARD = 'a "b"\\\n\x1b[2J} 1 é'


@contextlib.contextmanager
def broker_beside(broker, quota="64MiB"):
    other = Broker(broker.socket + "2", quota)
    try:
        yield other
    finally:
        other.kill()


def run(*command, **variables):
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False, timeout=PATIENCE
    )


def test_every_option_has_a_variable_whose_bad_value_is_named(tmp_path):
    options = set(re.findall(r"^  (--[a-z-]+)", run("tensorbusd", "--help").stdout, re.MULTILINE)) - {
        "--version"
    }
    assert len(options) == 10
    for option in options - {"--socket", "--group"}:
        variable = "TENSORBUS_" + option[2:].upper().replace("-", "_")
        outcome = run("tensorbusd", "--socket", tmp_path / "s", **{variable: "nonsense"})
        assert outcome.returncode != 0
        assert f'{variable} is "nonsense"' in outcome.stderr
    assert (
        'no group "nonsense"'
        in run("tensorbusd", "--socket", tmp_path / "s", TENSORBUS_GROUP="nonsense").stderr
    )
    assert "already running" in run("tensorbusd").stderr


def test_a_variable_sets_an_option_unless_the_command_line_does(broker, monkeypatch):
    monkeypatch.setenv("TENSORBUS_QUOTA", "8MiB")
    monkeypatch.setenv("TENSORBUS_CLIENT_MEMORY", "2MiB")
    with broker_beside(broker) as other, tensorbus.connect(other.socket) as bus:
        other.crash()
        assert bus.stats()["quota_bytes"] == 64 * MIB
        bus.put("large", bytes(2 * MIB))
        with pytest.raises(tensorbus.OutOfMemory, match="the limit is 2 MiB"):
            bus.put("more", 1)


@pytest.mark.parametrize("manager", ["system", "user"])
def test_the_units_pass_verification(manager, tmp_path):
    for unit in (UNITS / manager).iterdir():
        # systemd looks for a program only where programs are installed.
        (tmp_path / unit.name).write_text(unit.read_text().replace("=tensorbusd", f"={which('tensorbusd')}"))
    outcome = run(
        "systemd-analyze", f"--{manager}", "verify", *tmp_path.iterdir(), XDG_RUNTIME_DIR=str(tmp_path)
    )
    assert (outcome.returncode, [line for line in outcome.stderr.splitlines() if "tensorbus." in line]) == (
        0,
        [],
    )


class Manager:
    """systemd's side of socket activation, readiness and the descriptor store."""

    def __init__(self, path):
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(path)
        self.listener.listen()
        self.notifications = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notifications.bind("")
        self.store = {}
        self.ready = threading.Semaphore(0)
        self.process = None
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        while True:
            message, files, _, _ = socket.recv_fds(self.notifications, 4096, 1)
            fields = dict(line.split("=") for line in message.decode().splitlines())
            if "FDSTORE" in fields:
                self.store[fields["FDNAME"]] = files[0]
            if "FDSTOREREMOVE" in fields:
                os.close(self.store.pop(fields["FDNAME"]))
            if "READY" in fields:
                self.ready.release()

    def start(self, *options):
        files = {"tensorbus.socket": self.listener.fileno(), **self.store}
        # Up and out of the way first, so that no move overwrites a descriptor that has yet to move.
        moves = [(os.POSIX_SPAWN_DUP2, file, 500 + at) for at, file in enumerate(files.values())]
        for at in range(len(files)):
            moves += [(os.POSIX_SPAWN_DUP2, 500 + at, 3 + at), (os.POSIX_SPAWN_CLOSE, 500 + at)]
        variables = {
            "LISTEN_FDS": str(len(files)),
            "LISTEN_FDNAMES": ":".join(files),
            "NOTIFY_SOCKET": "@" + self.notifications.getsockname()[1:].decode(),
        }
        command = ["sh", "-c", 'LISTEN_PID=$$ exec tensorbusd "$@"', "sh", *options]
        self.process = os.posix_spawnp("sh", command, os.environ | variables, file_actions=moves)
        assert self.ready.acquire(timeout=PATIENCE)

    def end(self, number):
        os.kill(self.process, number)
        status = os.waitstatus_to_exitcode(os.waitpid(self.process, 0)[1])
        self.process = None
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as after_its_last_words:
            after_its_last_words.sendto(b"READY=1", self.notifications.getsockname())
        assert self.ready.acquire(timeout=PATIENCE)
        return status


@pytest.fixture
def manager(broker):
    manager = Manager(broker.socket + "2")
    yield manager
    if manager.process:
        manager.end(signal.SIGKILL)
    for file in manager.store.values():
        os.close(file)


def test_under_systemd_names_and_queues_outlast_a_kill_a_reload_and_a_restart(manager):
    manager.start("--systemd")
    bus = tensorbus.connect(manager.listener.getsockname())
    bus.put("model", np.arange(9), readonly=True)
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 0)):
        with bus.channel("jobs") as jobs:
            jobs.send(1)
            os.kill(manager.process, signal.SIGHUP)
            assert manager.ready.acquire(timeout=PATIENCE)
            assert manager.end(number) == status
            manager.start("--systemd")
            assert jobs.recv(0) == 1
        assert bus.get("model").tolist() == list(range(9))
    bus.delete("model")
    # The client's socket and mark, the journal, the socket's path and two tapes.
    assert eventually(lambda: sorted(name[0] for name in list(manager.store)) == list("ffjptt"))


def test_a_keeper_takes_an_activated_socket_and_reports_readiness(manager):
    manager.start()
    assert tensorbus.connect(manager.listener.getsockname()).stats()["clients"] == 1
    assert manager.end(signal.SIGTERM) == 0
    assert manager.store == {}
    assert "needs a socket from systemd" in run("tensorbusd", "--systemd").stderr


def scrape(broker):
    port = re.search(r"metrics on port (\d+)", broker.greeting)[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE).read().decode()
    assert "\x1b" not in text
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return port, {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_metrics_parse_whatever_a_channel_is_called_and_outlast_restarts(broker, monkeypatch):
    monkeypatch.setenv("TENSORBUS_METRICS", "127.0.0.1:0")

    with broker_beside(broker) as other, tensorbus.connect(other.socket) as bus:
        bus.put("model", np.zeros(MIB, np.uint8))
        other.crash()
        earlier_run = bus.channel(AWKWARD)
        bus.channel(AWKWARD, owned=True).close()
        jobs = bus.channel(AWKWARD, 8)
        for job in range(3):
            jobs.send(job)
        jobs.recv()
        other.upgrade()
        with pytest.raises(tensorbus.OutOfMemory):
            bus.empty((128 * MIB,), "uint8")
        port, metrics = scrape(other)
        earlier_run.close()
        label = r"a \"b\"\\\n\x1b[2J} 1 é"
        assert metrics["tensorbus_queue_depth", "channel", label] == 2
        assert metrics["tensorbus_sent_total", "channel", label] == 3
        assert metrics["tensorbus_live_bytes", "cpu"] == MIB
        assert (
            metrics["tensorbus_crashes_total",] == metrics["tensorbus_warnings_total", "out_of_memory"] == 1
        )

        taken = run("tensorbusd", "--socket", broker.socket + "3", "--metrics", f"127.0.0.1:{port}")
        assert taken.returncode == 1
        assert "cannot serve metrics" in taken.stderr


def test_metrics_count_a_services_calls_and_their_latency(broker, monkeypatch):
    monkeypatch.setenv("TENSORBUS_METRICS", "127.0.0.1:0")
    with broker_beside(broker) as other, tensorbus.connect(other.socket) as bus:
        server, doomed, service = bus.serve("s"), bus.serve("s"), bus.service("s")
        began = time.monotonic()
        for _ in range(100):
            parts = service.stream(0)
            server.recv().reply(0)
            list(parts)
        seconds = time.monotonic() - began
        calls = [service.stream(0) for _ in range(6)]
        server.recv().fail("no")
        with pytest.raises(SystemExit), doomed:  # noqa: PT012
            _lost = doomed.recv_many(2)
            raise SystemExit
        del calls[3:]
        assert service.depth() == 0
        metrics = scrape(other)[1]
    outcomes = "answered", "remote_error", "worker_lost", "cancelled"
    assert [metrics["tensorbus_calls_total", "s", outcome] for outcome in outcomes] == [100, 1, 2, 3]
    assert metrics["tensorbus_sent_total", "service", "s"] == 106
    assert (
        metrics["tensorbus_call_seconds_count", "s"]
        == metrics["tensorbus_call_seconds_bucket", "s", "+Inf"]
        == 100
    )
    assert 0 < metrics["tensorbus_call_seconds_sum", "s"] < seconds


def test_top_gives_a_line_of_json_for_each_view(bus):
    tensorbus.connect(label=AWKWARD).put("name", np.zeros(MIB, np.uint8))
    bus.channel("jobs", 8).send(1)
    output = run("tensorbus", "top", "--json", "--count=2", "--interval=0.01").stdout
    first, second = map(json.loads, output.splitlines())
    assert output.isascii()
    assert (first["stats"]["live_bytes"], first["names"][0]["name"]) == (MIB, "name")
    assert {"name": "jobs", "kind": "channel", "depth": 1, "sent_per_second": 0}.items() <= second["queues"][
        0
    ].items()
    (own,) = (client for client in second["clients"] if client["pid"] == os.getpid())
    assert (own["label"], own["user"]) == (AWKWARD, pwd.getpwuid(os.geteuid()).pw_name)


def test_top_shows_quota_names_channels_and_clients_as_text(bus):
    bus.put(AWKWARD, np.zeros(MIB, np.uint8))
    jobs = bus.channel("jobs", 8)
    jobs.send(1)
    with subprocess.Popen(
        ["tensorbus", "top", "--count=2", "--interval=0.5"], stdout=subprocess.PIPE, text=True
    ) as top:
        view = ""
        while "HOLDS" not in view:
            view += top.stdout.readline()
        jobs.send(2)
        view += top.stdout.read()
    assert "\x1b" not in view
    assert re.search(r"^cpu +\[ +\] +0% +1 MiB +2 MiB +4 GiB$", view, re.MULTILINE)
    assert re.search(r'^"a .*x1b.* é" +1 MiB +1$', view, re.MULTILINE)
    assert re.search(rf'^pid {os.getpid()} ".*" +\S+ +1 MiB$', view, re.MULTILINE)
    rows = re.findall(r"^jobs +channel +(\S+) +(\S+)", view, re.MULTILINE)
    assert rows[0] == ("1/8", "0.0")
    assert rows[1][0] == "2/8"
    assert 0 < float(rows[1][1]) <= 2


@pytest.mark.parametrize("ending", ["q", signal.SIGINT])
def test_top_fits_a_terminal_and_leaves_it_as_it_was(bus, ending):
    for name in range(100):
        bus.put(str(name), name)
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    shown = b""

    def read_until(text):
        nonlocal shown
        while text not in shown:
            assert select.select([ours], [], [], PATIENCE)[0]
            shown += os.read(ours, 4096)

    with subprocess.Popen(["tensorbus", "top", "--interval=100"], stdin=theirs, stdout=theirs) as top:
        read_until(b"\x1b[J")
        os.write(ours, b"q") if ending == "q" else top.send_signal(ending)
        read_until(b"\x1b[?1049l")
    assert top.returncode == 0
    assert termios.tcgetattr(theirs) == before
    assert shown.count(b"\n") == 23
    assert re.search(rb"and \d+ more", shown)
    os.close(ours)
    os.close(theirs)


def verdicts(outcome):
    return {
        subject: verdict
        for verdict, subject in re.findall(
            r"^(ok|note|PROBLEM) +(\w+(?: \w+)?)  ", outcome.stdout, re.MULTILINE
        )
    }


def test_doctor_checks_each_thing_and_leaves_nothing(bus):
    outcome = run("tensorbus", "doctor")
    assert list(verdicts(outcome)) == [
        "socket",
        "quota",
        "descriptors",
        "mappings",
        "crashes",
        "huge pages",
        "CUDA",
    ]
    assert (outcome.returncode, verdicts(outcome)["socket"]) == (0, "ok")
    assert eventually(lambda: bus.stats()["segments"] == 0)


@pytest.mark.quota("16MiB")
def test_doctor_says_what_to_change(bus, broker):
    bus.put("model", np.zeros(15 * MIB, np.uint8))
    broker.crash()
    full = run("tensorbus", "doctor")
    assert (full.returncode, verdicts(full)["quota"], verdicts(full)["crashes"]) == (1, "PROBLEM", "note")
    assert "raise tensorbusd --quota" in full.stdout
    absent = run("tensorbus", "--socket", broker.socket + "2", "doctor")
    assert (absent.returncode, verdicts(absent)) == (1, {"socket": "PROBLEM"})
    assert "$TENSORBUS_SOCKET" in absent.stdout
