"""A bus tensor stays one through multiprocessing, with or without install()."""

import copy
import io
import multiprocessing
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.multiprocessing import reductions

import tensorbus
import tensorbus.torch
from support import PATIENCE, START_METHODS, Broker, becomes_empty, on_bus, run_python
from tensorbus import storage_id


def round_trip(value):
    return pickle.loads(ForkingPickler.dumps(value))


def add_one(tensor, plain):
    tensor += 1
    plain.numpy()[:] += 1
    assert not on_bus(torch.zeros(1).share_memory_())


@pytest.mark.parametrize("method", START_METHODS)
def test_a_child_writes_to_the_tensors_that_it_was_given_and_installs_nothing(bus, method):
    plain = bus.zeros(2)
    child = multiprocessing.get_context(method).Process(target=add_one, args=(plain.torch(), plain))
    child.start()
    child.join()
    assert (child.exitcode, plain.numpy().tolist()) == (0, [2, 2])


@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_registering_torchs_reducers_again_moves_nothing_off_the_bus(
    bus, request, is_installed, strategy, monkeypatch
):
    if is_installed:
        request.getfixturevalue("installed")
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    monkeypatch.setattr(ForkingPickler, "_extra_reducers", dict(ForkingPickler._extra_reducers))
    reductions.init_reductions()
    dense, sparse, meta = bus.share(
        [torch.ones(2, 2) * 1j, torch.eye(2).to_sparse(), torch.empty(2, device="meta")]
    )
    sent = [dense.conj(), torch.nn.Parameter(dense), dense.untyped_storage(), sparse, meta]
    identities = [*map(storage_id, sent)]
    received = round_trip(sent)
    assert [*map(storage_id, received)] == [*map(storage_id, sent)] == identities
    assert (None in identities, received[0][0, 0]) == (False, -1j)


def test_private_tensors_beside_them_go_torchs_way_or_the_programs_own(bus, monkeypatch):
    shared, private = round_trip([bus.zeros(2).torch(), torch.ones(2)])
    assert (on_bus(shared), on_bus(private), private.is_shared()) == (True, False, True)
    monkeypatch.setitem(
        ForkingPickler._extra_reducers, torch.Tensor, lambda tensor: (list, (tensor.tolist(),))
    )
    shared, private = round_trip([shared, torch.ones(2)])
    assert (on_bus(shared), private) == (True, [1, 1])


def test_share_memory_leaves_a_bus_tensor_where_it_is(bus):
    plain = bus.zeros(2)
    tensor = plain.torch()
    assert tensor.is_shared()
    tensor.share_memory_().add_(1)
    assert plain.numpy().tolist() == [1, 1]


def test_torchs_own_reducer_is_refused_when_it_is_called_by_hand(bus):
    tensor = bus.zeros(2).torch()
    with pytest.raises(tensorbus.InvalidArgument, match="would move this tensor off the bus"):
        reductions.reduce_storage(tensor.untyped_storage())
    assert on_bus(tensor)


def test_bus_memory_that_torch_got_through_numpy_stays_shared_too():
    source = """
        import multiprocessing, tensorbus
        array = tensorbus.connect().zeros(4).numpy()
        import torch
        queue, tensor = multiprocessing.SimpleQueue(), torch.from_numpy(array[2:])
        queue.put(tensor)
        queue.get().add_(1)
        tensor.add_(1)
        print(array.tolist())
    """
    assert run_python(source) == "[0.0, 0.0, 2.0, 2.0]\n"


@pytest.mark.parametrize("imports", ["tensorbus, torch", "torch, tensorbus", "tensorbus.torch, torch"])
def test_torch_moves_no_bus_memory_whichever_is_imported_first(imports):
    first, second = imports.split(", ")
    source = f"""
        import {first}
        {"array = tensorbus.connect().zeros(2).numpy()" if first != "torch" else ""}
        import {second}
        {"array = tensorbus.connect().zeros(2).numpy()" if first == "torch" else ""}
        torch.from_numpy(array).share_memory_().add_(1)
        print(array.tolist())
    """
    assert run_python(source) == "[1.0, 1.0]\n"


def test_a_torch_that_lacks_what_the_bus_needs_gives_a_warning_and_breaks_nothing_else():
    source = """
        import multiprocessing, torch, warnings
        del torch._C._from_dlpack
        with warnings.catch_warnings(record=True) as caught:
            import tensorbus
        near, far = multiprocessing.Pipe()
        near.send(tensorbus.connect().zeros(1))
        print(far.recv().numpy(), ["_from_dlpack" in str(warning.message) for warning in caught])
    """
    assert run_python(source) == "[0.] [True]\n"


def test_a_subclass_that_only_wraps_tensors_is_not_shared():
    assert not torch.masked.masked_tensor(torch.ones(2), torch.ones(2, dtype=torch.bool)).is_shared()


def test_a_receiver_hears_that_the_broker_of_a_queued_tensor_has_stopped(bus, broker):
    tensor, queue = bus.zeros(2).torch(), multiprocessing.Queue()
    broker.kill()
    queue.put(tensor)
    with pytest.raises(tensorbus.BrokerLost):
        queue.get(timeout=PATIENCE)


def test_what_a_loaders_worker_leaves_behind_goes_at_once(bus):
    rows = bus.zeros((64, 2)).torch()
    next(iter(torch.utils.data.DataLoader(rows, batch_size=None, num_workers=1, prefetch_factor=8)))
    del rows
    assert becomes_empty(bus)


def test_a_tensorbus_tensor_and_its_storage_need_no_torch():
    source = """
        import multiprocessing, sys, tensorbus
        queue, tensor = multiprocessing.Queue(), tensorbus.connect().zeros(4)
        queue.put([tensor, tensor.storage])
        again, storage = queue.get(timeout=60)
        print(again.storage == storage == tensor.storage, "torch" in sys.modules)
    """
    assert run_python(source) == "True False\n"


def test_one_message_may_have_tensors_of_two_brokers(bus, broker):
    other = Broker(f"{broker.socket}.other", "1GiB")
    try:
        sent = [bus.zeros(1).torch(), tensorbus.connect(other.socket).zeros(1).torch()]
        assert [*map(storage_id, round_trip(sent))] == [*map(storage_id, sent)]
    finally:
        other.kill()


def test_a_message_outlives_its_senders_tensor_and_one_that_fails_holds_nothing(bus):
    queue = multiprocessing.Queue()
    queue.put(bus.share(torch.ones(2)))
    assert queue.get(timeout=PATIENCE).tolist() == [1, 1]
    with pytest.raises(TypeError, match="lock"):
        ForkingPickler.dumps([bus.zeros(2).torch(), bus.zeros(2), threading.Lock()])
    queue.close()
    queue.join_thread()
    assert becomes_empty(bus)


def save_and_load(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), save_and_load, copy.deepcopy])
def test_other_ways_to_serialize_still_copy_the_bytes(bus, duplicate):
    tensor = bus.share(torch.ones(2))
    copied = duplicate(tensor)
    assert (copied.tolist(), on_bus(copied), on_bus(tensor)) == ([1, 1], False, True)
