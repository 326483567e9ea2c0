"""Checks what producer.cpp sends, calls it, and checks the data again once its container has been killed."""

import os
import time

import numpy as np

import tensorbus

PATIENCE = 300


def check(work):
    matrix, transposed, last_row = (work[key].numpy() for key in ("matrix", "transposed", "last row"))
    assert matrix.nbytes == 1 << 30
    for start in range(0, len(matrix), 256):
        block = matrix[start : start + 256].ravel()
        assert (block == np.arange(start * matrix.shape[1], start * matrix.shape[1] + block.size)).all()
    assert transposed[3, 2] == matrix[2, 3]
    assert last_row.ctypes.data == matrix[-1].ctypes.data
    assert tensorbus.storage_id(matrix) == tensorbus.storage_id(transposed) is not None
    assert tensorbus.storage_id(work["plan"]) == tensorbus.storage_id(work["plan's row"]) is not None
    assert tensorbus.footprint([work["plan"], work["plan's row"]]) == {"meta": 1 << 40}


shared_memory = os.statvfs("/dev/shm")
assert shared_memory.f_blocks * shared_memory.f_frsize == 64 << 20

bus = tensorbus.connect()
work = bus.channel("work").recv(PATIENCE)
index, note = work["index"], work["note"].numpy()
check(work)
note[0] = 100 + index
bus.channel("written").send(index)
bus.get(f"answered {index}", PATIENCE)
assert note[1] == 200 + index
numbers = np.arange(12).reshape(3, 4) + index
assert list(bus.service("row sums").stream(numbers, PATIENCE)) == numbers.sum(1).tolist()
print("both writes arrived", flush=True)

deadline = time.monotonic() + PATIENCE
while any("producer" in holder["description"] for holder in bus.stats()["largest_holders"]):
    assert time.monotonic() < deadline, "the producer is still there"
    time.sleep(0.1)
check(work)
assert os.listdir("/dev/shm") == []
print("the data outlived its producer")
