"""Moving a storage frees its old bytes. No send and no array may read them afterwards."""

import concurrent.futures
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.multiprocessing as mp

import tensorbus.torch
from support import MIB, PATIENCE, Broker, Child, await_sleep, on_bus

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


MOVES = {
    "share_": tensorbus.torch.share_,
    "share_memory_": torch.Tensor.share_memory_,
    "queue": lambda tensor: mp.SimpleQueue().put(tensor),
    "bare storage": lambda tensor: tensor.untyped_storage().share_memory_(),
}


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("take", [torch.Tensor.numpy, np.from_dlpack, lambda tensor: tensor[1:].numpy()])
@pytest.mark.parametrize("move", MOVES)
def test_an_array_from_before_a_move_keeps_its_bytes(move, take):
    def move_and_read():
        tensor = torch.ones(LARGE)
        array = take(tensor)
        MOVES[move](tensor)
        is_shared = tensor.is_shared()
        del tensor
        return is_shared, array.min()

    assert Child(move_and_read).result() == (True, 1)


@pytest.mark.quota("2MiB")
@pytest.mark.usefixtures("installed")
@pytest.mark.filterwarnings("ignore:tensorbus leaves")
def test_an_array_keeps_its_bytes_when_the_move_is_left_to_torch():
    def move_and_read():
        tensor = torch.ones(LARGE)
        array = tensor.numpy()
        return tensor.share_memory_().is_shared(), on_bus(tensor), array.min()

    assert Child(move_and_read).result() == (True, False, 1)


@pytest.mark.usefixtures("installed", "no_collector")
@pytest.mark.parametrize("move", ["share_", "share_memory_", "queue"])
def test_old_bytes_are_kept_only_for_an_array_and_go_with_it(move):
    for has_an_array in False, True:
        source = np.ones(3)
        tensor, watched = torch.from_numpy(source).view(3, 1), weakref.ref(source)
        array = tensor.numpy() if has_an_array else None
        del source
        MOVES[move](tensor)
        assert (watched() is not None) == has_an_array
        del tensor, array
        assert watched() is None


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
        with pytest.raises(
            tensorbus.InvalidArgument, match="another broker, or to a connection that has ended"
        ):
            queue.put(old)
    finally:
        restarted.kill()
