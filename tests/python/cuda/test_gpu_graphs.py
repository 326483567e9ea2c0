"""torch captures graphs whole, whatever the bus does meanwhile."""

import concurrent.futures
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import tensorbus
from gpu_support import make
from support import PATIENCE, becomes_empty, start_python

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.filterwarnings("ignore:The CUDA Graph is empty"),
]
VALUES = torch.arange(4.0)


def capture():
    """Its end raises if the capture has been spoiled."""
    return torch.cuda.graph(torch.cuda.CUDAGraph())


@pytest.mark.parametrize("scope", [capture, tensorbus.capture_scope])
def test_a_tensor_that_is_dropped_in_a_capture_goes_after_it(bus, scope):
    dropped = bus.redeem(bus.ticket(make(bus, "owned", VALUES)))
    with scope():
        del dropped
        assert {bus.stats()["storages"] for _ in range(500)} == {1}
    assert becomes_empty(bus)


def test_a_queue_pickles_after_the_capture():
    queue, tensor = multiprocessing.Queue(), VALUES.cuda()
    with capture():
        queue.put(tensor)
        assert not queue._reader.poll(0.2)
    assert queue.get(timeout=PATIENCE).tolist() == VALUES.tolist()


def test_the_capturing_thread_may_pickle_but_not_send(bus):
    tensor = VALUES.cuda()
    with capture():
        loaded = pickle.loads(ForkingPickler.dumps(tensor))
        with pytest.raises(tensorbus.InvalidArgument, match="after the capture"):
            bus.put("early", tensor)
    assert loaded.tolist() == VALUES.tolist()


def test_another_thread_may_send_and_receive(bus):
    jobs, tensor = bus.channel("jobs"), VALUES.cuda()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, capture():
        pool.submit(jobs.send, tensor).result()
        copy = pool.submit(jobs.recv).result()
    assert copy.tolist() == VALUES.tolist()


def test_a_capture_that_is_spoiled_or_never_begins_holds_nothing_up(bus):
    unbegun, spoiled = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="non-default stream") as _kept:
        unbegun.capture_begin()
    with torch.cuda.stream(torch.cuda.Stream()):
        spoiled.capture_begin()
        with pytest.raises(RuntimeError):
            torch.cuda.synchronize()
        with pytest.raises(RuntimeError):
            spoiled.capture_end()
    bus.redeem(bus.ticket(bus.empty(4, device="cuda:0")))
    assert becomes_empty(bus)


def test_a_capture_that_never_ends_does_not_hold_up_the_exit():
    source = """
        import multiprocessing, torch, tensorbus.torch
        tensorbus.torch.install()
        queue, tensor, graph = multiprocessing.Queue(), torch.empty(4, device="cuda"), torch.cuda.CUDAGraph()
        torch.cuda.set_stream(torch.cuda.Stream())
        graph.capture_begin()
        queue.put(tensor)
        print("leaving", flush=True)
    """
    with start_python(source) as program:
        try:
            assert program.communicate(timeout=PATIENCE)[0] == "leaving\n"
        finally:
            program.kill()
