"""Ray as a peer, on this machine alone."""

import os
import socket
import subprocess
import sys
import warnings
from types import ModuleType


def leave_the_network() -> bool:
    """Restarts this program in a network namespace that has only loopback. False if it may not make one."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return True
    unshare = ["unshare", "--net"] + ["--map-root-user"] * (os.getuid() != 0)
    if subprocess.run([*unshare, "true"], check=False).returncode == 0:
        os.execvp("unshare", [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv])
    return False


def start_ray(folder: str) -> ModuleType:
    """Only after `leave_the_network`: Ray probes an outside address."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}
    # Ray writes a token to its home.
    os.environ["HOME"] = folder
    import ray  # noqa: PLC0415

    warnings.showwarning = lambda *_: None
    ray.init(
        address="local",
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=4 << 30,
        logging_level="error",
        log_to_driver=False,
        _temp_dir=folder,
    )
    return ray
