"""Experiments on the driver, each a generator for a process of its own. `settle.py` runs them.

Usage: python probes.py NAME ARGUMENTS_AS_JSON    It prints each result as JSON, and then waits for a line.
"""

import ctypes
import fcntl
import json
import mmap
import os
import select
import socket
import sys
import time
import uuid
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path

BYTES = 2 << 20
MARK = 0x5A
DESCRIPTOR, READ, READ_WRITE, REGISTER_READ_ONLY = 1, 1, 3, 8
SIZE, NO_FLAGS = c_uint64(BYTES), c_uint64(0)
# CUmemAllocationProp: pinned, exportable as a descriptor, on device 0.
PROPERTIES = (c_int * 8)(1, DESCRIPTOR, 1, 0)


class IpcHandle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


class Driver:
    """Its calls raise on an error. The first GPU's context is current."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self.cuInit(0)
        self.cuDevicePrimaryCtxRetain(byref(context), 0)
        self.cuCtxPushCurrent_v2(context)

    def __getattr__(self, name):
        def call(*arguments):
            if result := getattr(self._library, name)(*arguments):
                raise RuntimeError(f"{name} gives error {result}")

        return call

    def create(self):
        handle = c_uint64()
        self.cuMemCreate(byref(handle), SIZE, PROPERTIES, NO_FLAGS)
        return handle

    def export(self, handle):
        descriptor = c_int()
        self.cuMemExportToShareableHandle(byref(descriptor), handle, DESCRIPTOR, NO_FLAGS)
        return descriptor.value

    def import_from(self, descriptor):
        handle = c_uint64()
        self.cuMemImportFromShareableHandle(byref(handle), c_void_p(descriptor), DESCRIPTOR)
        return handle

    def map(self, handle, access=READ_WRITE):
        start = c_uint64()
        self.cuMemAddressReserve(byref(start), SIZE, c_uint64(0), c_uint64(0), NO_FLAGS)
        self.cuMemMap(start, SIZE, c_uint64(0), handle, NO_FLAGS)
        self.cuMemSetAccess(start, SIZE, (c_int * 3)(1, 0, access), c_uint64(1))
        return start

    def mark(self, start):
        self.cuMemsetD8Async(start, MARK, SIZE, None)
        self.cuStreamSynchronize(None)

    def read(self, start):
        found = ctypes.create_string_buffer(BYTES)
        self.cuMemcpyDtoHAsync_v2(found, start, SIZE, None)
        self.cuStreamSynchronize(None)
        return "the bytes are intact" if found.raw == bytes([MARK]) * BYTES else "THE BYTES ARE WRONG"


def outcome(action):
    try:
        return action() or "works"
    except Exception as error:
        return str(error).partition("\n")[0]


def gpus():
    driver, count, raw = Driver(), c_int(), ctypes.create_string_buffer(16)
    driver.cuDeviceGetCount(byref(count))
    yield [driver.cuDeviceGetUuid_v2(raw, n) or f"GPU-{uuid.UUID(bytes=raw.raw)}" for n in range(count.value)]


def export_allocation(holder):
    driver = Driver()
    handle = driver.create()
    driver.mark(driver.map(handle))
    socket.send_fds(socket.socket(fileno=holder), [b"."], [driver.export(handle)])
    yield "exported"


def import_allocation(descriptor):
    driver = Driver()
    yield driver.read(driver.map(driver.import_from(descriptor)))


def queue_writes(descriptor):
    driver, ballast = Driver(), c_uint64()
    start = driver.map(driver.import_from(descriptor))
    driver.cuMemAlloc_v2(byref(ballast), c_uint64(1 << 30))
    for _ in range(400):
        driver.cuMemsetD8Async(ballast, 0, c_uint64(1 << 30), None)
        driver.cuMemsetD8Async(start, 0, SIZE, None)
    yield "queued"


def reuse(descriptor):
    driver = Driver()
    start = driver.map(driver.import_from(descriptor))
    yield "ready"
    driver.mark(start)
    time.sleep(1)
    yield driver.read(start)


def export_block():
    driver, start, handle = Driver(), c_uint64(), IpcHandle()
    driver.cuMemAlloc_v2(byref(start), SIZE)
    driver.mark(start)
    driver.cuIpcGetMemHandle(byref(handle), start)
    yield bytes(handle).hex()


def open_block(handle):
    driver, start = Driver(), c_uint64()
    driver.cuIpcOpenMemHandle_v2(byref(start), IpcHandle.from_buffer_copy(bytes.fromhex(handle)), 1)
    while True:
        yield driver.read(start)


def write_to_readonly():
    driver = Driver()
    handle = driver.create()
    writable = driver.map(handle)
    driver.mark(writable)
    yield outcome(lambda: driver.mark(driver.map(handle, READ)))
    yield driver.read(writable)


def examine_descriptors():
    driver = Driver()
    first, second = (driver.export(driver.create()) for _ in range(2))
    poll = select.poll()
    poll.register(first)
    yield (
        f"{os.readlink(f'/proc/self/fd/{first}')}, close-on-exec: {not os.get_inheritable(first)}, "
        f"one inode for two: {os.path.sameopenfile(first, second)}, "
        f"poll: {[hex(events) for _, events in poll.poll(0)]}"
    )


def map_memfd(*, sealed):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = c_void_p
    file = libc.memfd_create(b"probe", 2)
    os.write(file, bytes(BYTES))
    if sealed:
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        file = os.open(f"/proc/self/fd/{file}", os.O_RDONLY)
    protection = mmap.PROT_READ if sealed else mmap.PROT_READ | mmap.PROT_WRITE
    return libc.mmap(None, SIZE, protection, mmap.MAP_SHARED, file, c_uint64(0))


def pin_sealed(flags):
    yield outcome(lambda: Driver().cuMemHostRegister_v2(c_void_p(map_memfd(sealed=True)), SIZE, flags))


def pin_and_fork():
    start = map_memfd(sealed=False)
    Driver().cuMemHostRegister_v2(c_void_p(start), SIZE, 1)
    entry = Path("/proc/self/smaps").read_text().partition(f"\n{start:x}-")[2]
    flags = entry.partition("VmFlags:")[2].partition("\n")[0].split()
    yield "a child does not get it" if "dc" in flags else "a child gets it"


def view_with_torch():
    import torch  # noqa: PLC0415

    import tensorbus  # noqa: PLC0415

    whole = torch.from_dlpack(tensorbus.connect().empty(64, "uint8", "cuda:0"))
    view = torch.empty(0, dtype=torch.int32, device="cuda").set_(whole.untyped_storage(), 2, (2,), (1,))
    view.copy_(torch.tensor([1, 2], dtype=torch.int32))
    yield "works" if whole[8:16].tolist() == [1, 0, 0, 0, 2, 0, 0, 0] else "THE BYTES ARE WRONG"


def allocate_in_a_pool():
    import torch  # noqa: PLC0415

    driver, start = Driver(), c_uint64()

    @ctypes.CFUNCTYPE(c_uint64, c_uint64, c_int, c_void_p)
    def allocate(nbytes, _device, _stream):
        driver.cuMemAlloc_v2(byref(start), c_uint64(nbytes))
        return start.value

    free = ctypes.CFUNCTYPE(None)(lambda: None)
    allocator = torch._C._cuda_customAllocator(*(ctypes.cast(f, c_void_p).value for f in (allocate, free)))
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.empty(BYTES, device="cuda")
    yield f"the pool's allocator is {'used' if tensor.data_ptr() == start.value else 'ignored'}"


def drop_during_a_capture():
    import torch  # noqa: PLC0415

    import tensorbus  # noqa: PLC0415

    dropped = tensorbus.connect().empty(64, device="cuda:0").torch()
    source, target = torch.empty(2, 64, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        del dropped
        time.sleep(0.2)
        target.copy_(source)
    yield "the capture survives"


def wait_for_a_slow_stream():
    import torch  # noqa: PLC0415

    import tensorbus  # noqa: PLC0415

    bus, tensor = tensorbus.connect(), torch.empty(64, device="cuda")
    bus.share(tensor)
    sleep = ctypes.CDLL(None).usleep
    Driver().cuLaunchHostFunc(None, sleep, 500_000)
    began, busy = time.perf_counter(), time.process_time()
    bus.share(tensor)
    yield f"{time.process_time() - busy:.2f} s of CPU time in {time.perf_counter() - began:.2f} s"


if __name__ == "__main__":
    steps = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    while sys.stdin.readline():
        print(json.dumps(outcome(lambda: next(steps))), flush=True)
    os._exit(0)
