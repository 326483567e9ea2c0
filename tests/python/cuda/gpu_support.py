"""The suite runs on whichever driver is loaded. The stand-in has no kernels, so tests only copy."""

import ctypes
import multiprocessing
import os
import pickle
import traceback

import torch

import tensorbus
import tensorbus.torch
from support import PATIENCE

DRIVER = ctypes.CDLL("libcuda.so.1")
IS_STAND_IN = hasattr(DRIVER, "stand_in_pins")
SORTS = ["owned", "borrowed"]

# The server has imported torch, and has not started CUDA.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["pytest", "torch", "tensorbus.torch"])


def _serve(pipe, environment, steps, arguments):
    os.environ |= environment
    running = steps(tensorbus.connect(), *arguments)
    while pipe.recv_bytes():
        try:
            pipe.send_bytes(pickle.dumps((next(running, None), None)))
        except BaseException:
            pipe.send_bytes(pickle.dumps((None, traceback.format_exc())))


class Worker:
    """Runs the generator `steps(bus, *arguments)` in a new process, as far as each `next` asks."""

    def __init__(self, steps, *arguments, **environment):
        environment["TENSORBUS_SOCKET"] = os.environ["TENSORBUS_SOCKET"]
        self._pipe, theirs = FORKSERVER.Pipe()
        self._process = FORKSERVER.Process(target=_serve, args=(theirs, environment, steps, arguments))
        self._process.start()
        theirs.close()

    def resume(self):
        """Lets it run, and does not wait."""
        self._pipe.send_bytes(b"go on")

    def __next__(self):
        self.resume()
        assert self._pipe.poll(PATIENCE), "the worker hangs"
        result, failure = pickle.loads(self._pipe.recv_bytes())
        assert failure is None, failure
        return result

    def kill(self):
        self._process.kill()
        self._process.join()


def make(bus, sort, values, device="cuda:0"):
    """A copy of a cpu tensor that is owned, borrowed or private."""
    if sort == "owned":
        return bus.empty(values.shape, values.dtype, device).torch().copy_(values)
    return tensorbus.torch.share_(values.to(device), bus) if sort == "borrowed" else values.to(device)


def download(tensor):
    """The same view, of a copy of its storage."""
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def queue_delay(microseconds):
    """As a slow kernel does, it holds up what is queued behind it on the current stream."""
    context, stream = ctypes.c_void_p(), torch.cuda.current_stream()
    assert DRIVER.cuDevicePrimaryCtxRetain(ctypes.byref(context), stream.device_index) == 0
    assert DRIVER.cuCtxPushCurrent_v2(context) == 0
    sleep = ctypes.CDLL(None).usleep
    assert DRIVER.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), sleep, microseconds) == 0
    assert DRIVER.cuCtxPopCurrent_v2(None) == 0


def has_started_cuda():
    return DRIVER.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def uuid_of(index):
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"
