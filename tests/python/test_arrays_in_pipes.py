"""Under tensorbus.install(), a NumPy array arrives as its pickle would."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import pickle
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import tensorbus
from support import MIB, PATIENCE, START_METHODS, Child, becomes_empty, eventually, on_bus, run_python

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def for_numpy(bus):
    tensorbus.install(bus)
    yield
    tensorbus.uninstall()


@pytest.fixture
def arrays_received():
    before = tensorbus.report().received["arrays"]
    return lambda: tensorbus.report().received["arrays"] - before


def large(number=0):
    return np.arange(MIB // 8) + number


def plus_one(array):
    array += 1
    return array


def pass_on(queue, simple_queue, near, one_way):
    simple_queue.put(plus_one(queue.get()))
    one_way.send(plus_one(near.recv()))
    near.send(tensorbus.report())


@pytest.mark.parametrize("method", START_METHODS)
def test_queues_and_pipes_carry_copies_that_outlast_their_sender(method, arrays_received):
    context, array = multiprocessing.get_context(method), large()
    queue, simple_queue, (ours, theirs), (reader, writer) = (
        context.Queue(),
        context.SimpleQueue(),
        context.Pipe(),
        context.Pipe(duplex=False),
    )
    child = context.Process(target=pass_on, args=(queue, simple_queue, theirs, writer))
    child.start()
    queue.put(array)
    ours.send(array)
    child.join()
    report = ours.recv()
    assert (report.sent["arrays"], report.received["arrays"], report.fell_back) == (2, 2, {})
    for answer in simple_queue.get(), reader.recv():
        assert np.array_equal(answer, large(1))
    assert (np.array_equal(array, large()), arrays_received()) == (True, 2)


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("kind", ["Pool", "ProcessPoolExecutor"])
def test_pools_carry_copies(bus, method, kind, arrays_received):
    context = multiprocessing.get_context(method)
    with context.Pool(1) if kind == "Pool" else concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        answers = list(pool.map(plus_one, [large(number) for number in range(5)]))
    assert np.array_equal(answers, [large(number + 1) for number in range(5)])
    assert arrays_received() == 5
    assert becomes_empty(bus)


def test_a_loaders_collate_may_give_arrays_and_its_tensors_go_torchs_way(arrays_received):
    def collate(rows):
        return np.stack([large(row) for row in rows]), torch.tensor(rows)

    loader = DataLoader(range(6), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork")
    batches, labels = zip(*loader, strict=True)
    assert np.array_equal(np.concatenate(batches), [large(row) for row in range(6)])
    assert (arrays_received(), any(map(on_bus, labels))) == (3, False)


def facts_of(array):
    flags = [array.flags[flag] for flag in ("C_CONTIGUOUS", "F_CONTIGUOUS", "ALIGNED")]
    return type(array), array.dtype, array.shape, flags, array.tolist()


GRID = np.arange(600 * 500, dtype=np.float32).reshape(600, 500)
GAPPED = np.dtype([("a", "u1"), ("b", "f8")], align=True)
KINDS = {
    "fortran": lambda: np.asfortranarray(GRID),
    "reversed with gaps": lambda: GRID[::-1, ::2],
    "broadcast": lambda: np.broadcast_to(GRID[0], (600, 500)),
    "unaligned": lambda: np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
    "structured": lambda: GRID.ravel().astype(np.uint8).astype(GAPPED)[::2],
    "dates": lambda: large().astype("datetime64[s]"),
    "text": lambda: large().astype("U8"),
    "no axis": lambda: np.array("x" * MIB),
}
LEFT_ALONE = {
    "small": lambda: GRID[0],
    "objects": lambda: large().astype(object),
    "big-endian": lambda: large().astype(">i8"),
    "masked": lambda: np.ma.masked_greater(large(), 7),
}


@pytest.mark.parametrize("kind", [*KINDS, *LEFT_ALONE])
def test_each_kind_arrives_as_its_pickle_would(kind, arrays_received):
    array, (ours, theirs) = (KINDS | LEFT_ALONE)[kind](), FORK.Pipe()
    sender = Child(lambda: ours.send([array, array]))
    first, second = theirs.recv()
    sender.result()
    assert facts_of(first) == facts_of(pickle.loads(pickle.dumps(array)))
    assert (first is second, first.flags.writeable, arrays_received()) == (True, True, kind in KINDS)


def test_a_copy_stays_private_across_a_fork_and_when_sent_on(bus):
    ours, theirs = FORK.Pipe()
    shared = bus.share(large())
    ours.send(shared)
    copy = theirs.recv()
    shared[:] = -1
    Child(lambda: copy.fill(-2)).result()
    ours.send(copy)
    theirs.recv().fill(-3)
    assert (np.array_equal(copy, large()), on_bus(copy)) == (True, False)


@pytest.mark.parametrize("duplex", [True, False])
def test_it_lasts_as_long_as_any_process_can_read_the_pipe(bus, broker, duplex):
    (reader, writer), go = FORK.Pipe(duplex), FORK.Event()
    Child(lambda: [writer.send(large(number)) for number in range(2)]).result()
    writer.close()
    late = Child(lambda: go.wait() and reader.recv()[0])
    reader.close()
    broker.crash()
    # Once this one has gone, the broker has looked at both.
    unread = FORK.Pipe(duplex)
    unread[1].send(large())
    unread[0].close()
    assert eventually(lambda: bus.stats()["tickets"] == 2)
    go.set()
    assert late.result() == 0
    assert becomes_empty(bus)


class Reduced:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


@pytest.mark.usefixtures("no_collector")
def test_an_item_that_fails_to_load_leaves_nothing_in_an_open_pipe(bus):
    ours, theirs = FORK.Pipe()
    ours.send([Reduced(int, ("no number",)), large()])
    with contextlib.suppress(ValueError):
        pytest.fail(f"it loaded: {theirs.recv()}")
    assert becomes_empty(bus)


def has_no_tickets():
    return tensorbus.connect().stats()["tickets"] == 0


def test_an_array_is_taken_before_the_rest_is_loaded_so_closing_the_pipe_meanwhile_loses_nothing():
    ours, theirs = FORK.Pipe()
    ours.send([Reduced(has_no_tickets, ()), large()])
    assert theirs.recv()[0]


def test_an_earlier_patch_of_the_pickler_still_runs():
    source = """
        import functools
        from multiprocessing.reduction import ForkingPickler
        stock = ForkingPickler.__init__
        ForkingPickler.__init__ = functools.wraps(stock)(lambda *arguments: print("ran") or stock(*arguments))
        import tensorbus
        ForkingPickler.dumps(1)
    """
    assert run_python(source) == "ran\n"


def test_a_watched_duplex_pipe_still_has_its_end_of_file():
    ours, theirs = FORK.Pipe()
    ours.send(large())
    ours.close()
    assert np.array_equal(theirs.recv(), large())
    with pytest.raises(EOFError):
        theirs.recv()


@pytest.mark.parametrize("duplex", [True, False])
def test_a_sender_soon_waits_for_a_receiver_that_does_not_read(duplex):
    _reader, writer = FORK.Pipe(duplex)
    os.set_blocking(writer.fileno(), False)
    with pytest.raises(BlockingIOError):
        list(map(writer.send, 32 * [large()]))


def test_listeners_managers_and_bare_pickles_are_left_alone(broker):
    def exchange():
        with (
            Listener(f"{broker.socket}.own") as listener,
            Client(listener.address) as client,
            listener.accept() as server,
        ):
            for sender, receiver in (client, server), (server, client):
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    pool.submit(sender.send, large())
                    assert np.array_equal(receiver.recv(), large())
        with FORK.Manager() as manager:
            assert np.array_equal(manager.list([large()])[0], large())
        assert bytes(ForkingPickler.dumps(large())) == pickle.dumps(large())
        return tensorbus.report()

    report = Child(exchange).result()
    assert (report.sent["arrays"], report.received["arrays"], sum(report.fell_back.values())) == (0, 0, 4)


@pytest.mark.quota("8MiB")
@pytest.mark.parametrize("trouble", ["no room", "had stopped"])
def test_what_the_bus_cannot_take_is_pickled_as_before(broker, trouble, arrays_received):
    queue, before = FORK.Queue(), tensorbus.report().fell_back
    queue.put(large())
    queue.get(timeout=PATIENCE)
    array = np.arange(2 * MIB) if trouble == "no room" else large()
    if trouble == "had stopped":
        broker.kill()
    for _ in range(2):
        queue.put([array, "after"])
        assert np.array_equal(queue.get(timeout=PATIENCE)[0], array)
    added = {why: count - before.get(why, 0) for why, count in tensorbus.report().fell_back.items()}
    assert (arrays_received(), [count for why, count in added.items() if trouble in why]) == (1, [2])


def test_a_reducer_of_the_programs_own_comes_first(monkeypatch):
    monkeypatch.setitem(ForkingPickler._extra_reducers, np.ndarray, lambda array: (int, (len(array),)))
    ours, theirs = FORK.Pipe()
    ours.send(large())
    assert theirs.recv() == len(large())
