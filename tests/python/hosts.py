"""Hosts made of network namespaces, each with a broker and some ranks. Nothing outside can be reached."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import tempfile
import time
import traceback
from pathlib import Path

from support import PATIENCE, Broker

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
FORK = multiprocessing.get_context("fork")
DIED = "died"


def can_make_networks():
    unshare = ["unshare", "--net"] + ["--map-root-user"] * (os.getuid() != 0)
    veth = ["ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    return subprocess.run([*unshare, *veth], stderr=subprocess.DEVNULL, check=False).returncode == 0


def leave_the_network():
    """Moves this process, which must have one thread, to a network that has only loopback."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    if user:
        for file, text in ("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1"):
            Path("/proc/self", file).write_text(text)
    shell("ip link set lo up")


def shell(command):
    subprocess.run(command, shell=True, check=True)


def _network_counter(column):
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[column]) for line in lines if "eth0:" in line)


def received_bytes():
    """From other hosts."""
    return _network_counter(0)


def sent_bytes():
    return _network_counter(8)


def slow_down_this_host():
    shell("tc qdisc add dev eth0 root tbf rate 100mbit burst 256kb latency 50ms")


def end_this_host(*, silently):
    """A host that loses power does not even close its connections."""
    if silently:
        shell("ip link set eth0 down")
    os.killpg(0, signal.SIGKILL)


def _rank(program, rank, environment, folder):
    os.environ |= environment
    try:
        outcome = program(rank), None
    except BaseException:
        outcome = None, traceback.format_exc()
    (folder / f"{rank}.result").write_bytes(pickle.dumps(outcome))


def _host(program, host, ranks, world, quota, folder):
    os.setpgid(0, 0)
    leave_the_network()
    cable = f"ip link add name port{host} up master switch type veth peer name eth0 netns {os.getpid()}"
    shell(f"nsenter --target {os.getppid()} --net {cable}")
    shell(f"ip address add 10.0.0.{host + 1}/24 dev eth0 && ip link set eth0 up")
    broker = Broker(f"{folder}/{host}.sock", quota)
    shared = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(world)}
    shared |= {"GLOO_SOCKET_IFNAME": "eth0", "TENSORBUS_SOCKET": broker.socket}
    workers = [
        FORK.Process(target=_rank, args=(program, rank, shared | {"RANK": str(rank)}, folder))
        for rank in ranks
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    broker.kill()


def _switch(program, quotas, ranks_each, folder, patience):
    leave_the_network()
    shell("ip link add name switch up type bridge")
    hosts = []
    for host, quota in enumerate(quotas):
        ranks = range(host * ranks_each, (host + 1) * ranks_each)
        arguments = program, host, ranks, len(quotas) * ranks_each, quota, folder
        hosts.append(FORK.Process(target=_host, args=arguments))
        hosts[-1].start()
    deadline = time.monotonic() + patience
    for host in hosts:
        host.join(max(deadline - time.monotonic(), 0))
    hanging = [host for host in hosts if host.is_alive()]
    for host in hanging:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(host.pid, signal.SIGKILL)
    assert not hanging, "a host hangs"


def on_hosts(program, quotas=("4GiB",) * 3, ranks_each=2, patience=2 * PATIENCE):
    """The results of `program(rank)`, which is forked with torchrun's variables. Each quota is a host's."""
    with tempfile.TemporaryDirectory() as folder:
        switch = FORK.Process(target=_switch, args=(program, quotas, ranks_each, Path(folder), patience))
        switch.start()
        switch.join()
        files = [Path(folder, f"{rank}.result") for rank in range(len(quotas) * ranks_each)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (DIED, None) for file in files]
    failures = [failure for _, failure in outcomes if failure]
    assert not failures, "\n".join(failures)
    assert switch.exitcode == 0
    return [result for result, _ in outcomes]
