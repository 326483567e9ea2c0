"""Moving a storage frees its old bytes. No send may read them afterwards, and no move may end its sharing."""

import concurrent.futures
import threading

import pytest
import torch
import torch.multiprocessing as mp

import tensorbus.torch
from support import MIB, PATIENCE, Broker, Child, await_sleep

# The allocator unmaps a block of this many floats at once, so a late read crashes.
LARGE = 16 * MIB


@pytest.mark.parametrize("move", [tensorbus.torch.share_, torch.Tensor.share_memory_])
def test_a_storage_may_move_while_its_send_waits(bus, move):
    jobs, tensor = bus.channel("jobs", 1), torch.ones(LARGE)
    jobs.send("in the way")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_native_id).result()
        started = threading.Event()
        sending = pool.submit(lambda: started.set() or jobs.send(tensor))
        started.wait()
        await_sleep(thread)
        move(tensor)
        jobs.recv()
        sending.result()
    assert jobs.recv(PATIENCE).eq(1).all()


def test_a_storage_may_move_while_its_value_is_converted(bus):
    tensor = torch.ones(LARGE)

    class Mover(list):
        def __iter__(self):
            tensorbus.torch.share_(tensor, bus)
            return iter(())

    assert bus.share([tensor, Mover()])[0].eq(1).all()


@pytest.mark.usefixtures("installed")
def test_after_a_restart_new_tensors_are_shared_and_old_ones_are_refused(broker):
    old = torch.zeros(2).share_memory_()
    broker.kill()
    restarted = Broker(broker.socket, "1GiB")
    try:
        tensorbus.torch.install()
        queue, new = mp.SimpleQueue(), torch.zeros(2)
        queue.put(new)
        Child(lambda: queue.get().add_(1).tolist()).result()
        assert new.tolist() == [1, 1]
        # A copy would hide the receiver's writes from the sender.
        with pytest.raises(tensorbus.InvalidArgument, match="another broker, or to one that has stopped"):
            queue.put(old)
    finally:
        restarted.kill()
