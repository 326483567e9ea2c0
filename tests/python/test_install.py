"""The children's functions do not mention install(), as in an unchanged program."""

import concurrent.futures
import multiprocessing.queues
import os
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing as mp

import tensorbus.torch
from samples import describe_all, make_samples
from support import PATIENCE, START_METHODS, Child, becomes_empty, on_bus, run_python
from tensorbus import storage_id

pytestmark = pytest.mark.usefixtures("installed")


def add_one(tensor):
    """Returns a view of the tensor, and a new tensor."""
    return tensor.add_(1)[1:], torch.full((2,), 7)


def serve(argument, queue, simple_queue, pipe):
    pipe.send([add_one(tensor) for tensor in (argument, queue.get(), simple_queue.get(), pipe.recv())])


def check_answer(sent, answer):
    view, new = answer
    assert sent.tolist() == [1, 1]
    assert view.untyped_storage() is sent.untyped_storage()
    assert new.tolist() == [7, 7]
    assert on_bus(sent)
    assert on_bus(new)


@pytest.mark.parametrize("method", START_METHODS)
def test_arguments_queues_and_pipes_share_in_both_directions(method):
    context = mp.get_context(method)
    tensors = [torch.zeros(2).share_memory_(), torch.zeros(2), torch.zeros(2), torch.zeros(2)]
    queue, simple_queue, (ours, theirs) = context.Queue(), context.SimpleQueue(), context.Pipe()
    child = context.Process(target=serve, args=(tensors[0], queue, simple_queue, theirs))
    child.start()
    queue.put(tensors[1])
    simple_queue.put(tensors[2])
    ours.send(tensors[3])
    # torch's own sharing needs the sender alive.
    child.join()
    assert child.exitcode == 0
    for sent, answer in zip(tensors, ours.recv(), strict=True):
        check_answer(sent, answer)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_pool_shares_in_both_directions(method):
    tensors = [torch.zeros(2) for _ in range(5)]
    with mp.get_context(method).Pool(1) as pool:
        for sent, answer in zip(tensors, pool.map(add_one, tensors), strict=True):
            check_answer(sent, answer)


def report_sharing(pipe, generations):
    if generations == 0:
        return pipe.send(on_bus(torch.ones(2).share_memory_()))
    child = mp.get_context("spawn").Process(target=report_sharing, args=(pipe, generations - 1))
    child.start()
    return child.join()


def test_a_grandchild_that_is_sent_no_tensor_uses_the_bus():
    ours, theirs = mp.Pipe()
    report_sharing(theirs, 2)
    assert ours.poll()
    assert ours.recv()


def test_a_process_that_is_older_than_install_keeps_sharing():
    source = """
        import torch, torch.multiprocessing as mp, tensorbus.torch
        with mp.get_context("fork").Pool(1) as pool:
            tensorbus.torch.install()
            tensor = torch.zeros(2)
            back = pool.apply(torch.Tensor.add_, (tensor, 1))
            print(tensor.tolist(), back.untyped_storage() is tensor.untyped_storage())
    """
    assert run_python(source) == "[1.0, 1.0] True\n"


def descend(model, row):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for _ in range(30):
        optimizer.zero_grad()
        (model(torch.tensor([row])) - row).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_hogwild_workers_train_the_parents_model(method):
    model = torch.nn.Embedding(2, 1, sparse=True).share_memory()
    assert model.weight.is_shared()
    assert on_bus(model.weight)
    workers = [mp.get_context(method).Process(target=descend, args=(model, row)) for row in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert model.weight.flatten().tolist() == pytest.approx([0, 1], abs=1e-5)


def test_every_kind_of_tensor_arrives_as_sent():
    queue = mp.SimpleQueue()
    Child(lambda: queue.put(make_samples()))
    assert describe_all(queue.get()) == describe_all(make_samples())


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_any_object_travels_under_one_ticket(bus):
    def send():
        base, meta = torch.arange(6.0), torch.empty(6, device="meta")
        many = {torch.ones(2) for _ in range(100)}
        aliases = [base, base[2:], base.untyped_storage(), base.storage()]
        ours.send(Holder(aliases=aliases, metas=[meta, meta[2:]], many=many, model=torch.nn.Linear(2, 2)))

    ours, theirs = mp.Pipe()
    Child(send).result()
    assert bus.stats()["tickets"] == 1
    holder = theirs.recv()
    base, view, storage, typed = holder.aliases
    assert base.untyped_storage() is view.untyped_storage() is storage is typed.untyped()
    assert holder.metas[0].untyped_storage() is holder.metas[1].untyped_storage()
    assert len({storage_id(tensor) for tensor in holder.many} - {None}) == 100
    assert on_bus(holder.model.weight)


@pytest.mark.usefixtures("no_collector")
def test_nothing_is_left_after_a_message_or_a_failed_one(bus):
    ours, theirs = mp.Pipe()
    ours.send(torch.ones(2))
    assert theirs.recv().is_shared()
    with pytest.raises(TypeError, match="lock"):
        ours.send([torch.ones(2), threading.Lock()])
    assert becomes_empty(bus)


def test_descriptors_do_not_grow_with_tensors():
    queue = mp.SimpleQueue()
    before = len(os.listdir("/proc/self/fd"))
    Child(lambda: queue.put([torch.ones(2) for _ in range(3000)]))
    tensors = queue.get()
    assert len(os.listdir("/proc/self/fd")) < before + 10 < len(tensors)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: torch.ones(2, requires_grad=True) * 2, "non-leaf"), (threading.Lock, "cannot pickle")],
)
def test_an_item_that_cannot_be_pickled_is_reported_and_dropped_as_without_the_line(make, cause, capfd):
    queue = mp.Queue()
    queue.put([torch.ones(2), make()])
    queue.put("next")
    assert queue.get(timeout=PATIENCE) == "next"
    assert cause in capfd.readouterr().err


def test_an_executor_still_reports_what_it_cannot_pickle():
    with concurrent.futures.ProcessPoolExecutor(1, mp.get_context("fork")) as pool:
        assert isinstance(pool.submit(len, [threading.Lock()]).exception(), TypeError)
        sent = torch.zeros(2)
        check_answer(sent, pool.submit(add_one, sent).result())


def test_a_lost_broker_is_an_error_at_both_ends_of_a_queue(broker):
    queue = mp.Queue()
    queue.put(torch.ones(2))
    assert queue._reader.poll(PATIENCE)
    broker.kill()
    with pytest.raises(tensorbus.BrokerLost):
        queue.get(timeout=PATIENCE)
    queue.put(torch.ones(2))
    with pytest.raises(tensorbus.BrokerLost):
        queue.get(timeout=PATIENCE)


def test_a_lost_broker_does_not_hang_a_pool(broker):
    with mp.get_context("fork").Pool(1) as pool:
        broker.kill()
        with pytest.raises(Exception, match="broker"):
            pool.apply_async(torch.ones, (2,)).get(PATIENCE)
        with pytest.raises(tensorbus.BrokerLost):
            pool.apply_async(len, (torch.ones(2),)).get(PATIENCE)


def test_uninstall_puts_everything_back(bus):
    def hooks():
        owners = ForkingPickler, torch.UntypedStorage, multiprocessing.queues.Queue
        tables = [*map(vars, owners), ForkingPickler._extra_reducers, mp.current_process()._config]
        return [dict(table) for table in tables], torch.utils.data._utils.worker._worker_loop

    tensorbus.torch.uninstall()
    stock = hooks()
    tensorbus.torch.install()
    tensorbus.torch.install()
    assert hooks() != stock
    kept = torch.ones(2).share_memory_()
    tensorbus.torch.uninstall()
    assert hooks() == stock
    assert not on_bus(torch.ones(2).share_memory_())
    assert on_bus(kept)
