"""Under install(), a message lasts just as long as some process could read it."""

import multiprocessing
import os
import time
from pathlib import Path

import pytest
import torch

import tensorbus
from support import PATIENCE, START_METHODS, Child, becomes_empty, eventually, on_bus

pytestmark = pytest.mark.usefixtures("installed")


def fill(queue):
    for number in range(3):
        queue.put(torch.full((1024,), number))


def drain(queue, go, results):
    go.wait()
    results.put([int(queue.get()[-1]) for _ in range(3)])


def sleep_on(tensor):
    time.sleep(PATIENCE)


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue"])
@pytest.mark.parametrize("sender_exits", [False, True])
def test_what_is_left_in_a_queue_goes_with_its_last_reader(bus, broker, kind, sender_exits):
    context = multiprocessing.get_context("fork")
    queue = getattr(context, kind)()
    if sender_exits:
        sender = context.Process(target=fill, args=(queue,))
        sender.start()
        sender.join()
    else:
        fill(queue)
    assert eventually(lambda: bus.stats()["tickets"] == 3)
    broker.crash()
    assert on_bus(queue.get())
    queue.close()
    assert becomes_empty(bus)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_reader_that_has_not_connected_yet_keeps_the_messages(bus, method):
    context = multiprocessing.get_context(method)
    queue, go, results = context.Queue(), context.Event(), context.SimpleQueue()
    reader = context.Process(target=drain, args=(queue, go, results))
    fill(queue)
    reader.start()
    queue.close()
    queue.join_thread()
    # Once this one has gone, the broker has looked at both.
    unread = context.SimpleQueue()
    unread.put(torch.ones(1))
    unread.close()
    assert eventually(lambda: bus.stats()["tickets"] == 3)
    go.set()
    assert results.get() == [0, 1, 2]
    reader.join()
    assert becomes_empty(bus)


def test_a_watched_pipe_still_has_its_end_of_file():
    queue = multiprocessing.SimpleQueue()
    queue.put(torch.ones(4))
    queue._writer.close()
    assert queue.get().sum() == 4
    assert queue._reader.poll(PATIENCE)
    with pytest.raises(EOFError):
        queue.get()


@pytest.mark.usefixtures("no_collector")
def test_the_tasks_of_a_terminated_pool_go_while_the_pool_is_kept(bus):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map_async(sleep_on, [torch.ones(1024) for _ in range(8)], chunksize=1)
        assert eventually(lambda: bus.stats()["storages"] == 8)
    assert becomes_empty(bus)
    pool.terminate()
    pool.join()


def answer_when_told(tensor):
    os.read(tensor.item(), 1)
    return tensor + 1


def test_a_pool_whose_broker_has_stopped_for_good_raises(bus, broker):
    told, tell = os.pipe()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        running, waiting = (pool.apply_async(answer_when_told, (torch.tensor(told),)) for _ in range(2))
        assert eventually(lambda: [bus.stats()[key] for key in ("storages", "tickets")] == [2, 1])
        broker.kill()
        os.write(tell, b"..")
        later = pool.apply_async(answer_when_told, (torch.tensor(told),))
        for task in (running, waiting, later):
            with pytest.raises(tensorbus.BrokerLost, match="broker"):
                task.get(PATIENCE)
    os.close(told)
    os.close(tell)


def test_a_pool_that_cannot_send_a_new_worker_its_tensors_raises(broker):
    with multiprocessing.get_context("spawn").Pool(1, len, (torch.ones(4),), maxtasksperchild=1) as pool:
        worker = pool._pool[0]
        assert eventually(lambda: tensorbus.connect().stats()["tickets"] == 0)
        broker.kill()
        assert pool.apply_async(os.getpid).get(PATIENCE) == worker.pid
        with pytest.raises(tensorbus.Error, match="broker"):
            pool.apply_async(os.getpid).get(PATIENCE)


def close_the_sockets():
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 2 and Path(f"/proc/self/fd/{number}").is_socket():
            os.close(number)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_child_that_has_closed_its_connection_still_uses_its_queues(device):
    tasks, results = multiprocessing.SimpleQueue(), multiprocessing.SimpleQueue()

    def serve():
        close_the_sockets()
        results.put(torch.ones(2, device=device))
        close_the_sockets()
        results.put(int(tasks.get().sum()))

    tasks.put(torch.ones(3))
    Child(serve).result()
    assert (results.get().shape, results.get()) == ((2,), 3)
