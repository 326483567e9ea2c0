"""Other uses of what install() patches."""

import concurrent.futures
import io
import logging
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

import tensorbus.torch
from support import MIB, PATIENCE, START_METHODS, Child, becomes_empty, eventually, on_bus

pytestmark = pytest.mark.usefixtures("installed")


def test_another_pickler_may_borrow_the_reducers():
    file, tensor = io.BytesIO(), torch.arange(3)
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = dict(ForkingPickler._extra_reducers)
    pickler.dump([tensor, tensor[1:]])
    whole, part = pickle.loads(file.getvalue())
    assert whole.untyped_storage() is part.untyped_storage() is tensor.untyped_storage()


def test_a_pickle_may_be_loaded_while_it_is_written():
    def write(descriptor):
        with open(descriptor, "wb") as file:
            ForkingPickler(file).dump([torch.arange(3), bytes(MIB)])

    reader, writer = os.pipe()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, open(reader, "rb") as file:
        pool.submit(write, writer)
        assert pickle.load(file)[0].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_pickle_loads_again_while_something_else_holds_its_storages(bus, broker, device):
    tensor = torch.zeros(2, device=device)
    data = bytes(ForkingPickler.dumps({"tail": tensor[1:]}))
    for _ in range(2):
        assert Child(
            lambda: tensorbus.storage_id(pickle.loads(data)["tail"].add_(1))
        ).result() == tensorbus.storage_id(tensor)
        broker.crash()
    assert device == "meta" or tensor.tolist() == [0, 2]
    del tensor
    assert becomes_empty(bus)
    with pytest.raises(tensorbus.NotFound, match="loads only while another holder"):
        pickle.loads(data)


def test_a_log_record_that_does_not_pickle_is_only_reported(capfd):
    queue = mp.Queue()
    queue.put(logging.makeLogRecord({"lock": threading.Lock()}))
    queue.put("next")
    assert queue.get(timeout=PATIENCE) == "next"
    assert "cannot pickle" in capfd.readouterr().err


stock_loop = worker._worker_loop


def own_loop(*arguments):
    os.environ["OWN_LOOP"] = "ran"
    stock_loop(*arguments)


def collate_in_own_loop(rows):
    return os.environ["OWN_LOOP"], torch.tensor(rows), threading.Lock() if rows == [1] else None


@pytest.mark.parametrize("method", START_METHODS)
def test_a_programs_own_worker_loop_still_runs_and_its_loader_still_raises(monkeypatch, method):
    tensorbus.torch.uninstall()
    monkeypatch.setattr(worker, "_worker_loop", own_loop)
    tensorbus.torch.install()
    options = {"num_workers": 1, "collate_fn": collate_in_own_loop, "multiprocessing_context": method}
    batches = iter(DataLoader(range(2), timeout=PATIENCE, **options))
    word, batch, _ = next(batches)
    assert (word, on_bus(batch)) == ("ran", True)
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)


class Reporting:
    def __init__(self, report):
        self.report = report

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.report(torch.tensor(index))
        return index


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "Pipe"])
def test_what_a_loaders_worker_puts_on_the_programs_own_queue_outlasts_it(bus, kind):
    made = getattr(mp, kind)()
    put, get = (made[0].send, made[1].recv) if kind == "Pipe" else (made.put, made.get)
    loader = DataLoader(Reporting(put), num_workers=1, multiprocessing_context="fork")
    assert torch.cat(list(loader)).tolist() == [0, 1, 2]
    assert eventually(lambda: bus.stats()["clients"] == 1)
    assert [get().item() for _ in range(3)] == [0, 1, 2]


def test_a_custom_collate_gets_zeros_to_pad_with():
    def pad(rows):
        batch = torch.FloatTensor(rows[0]._typed_storage()._new_shared(MIB))
        untouched = bool(batch.eq(0).all())
        return batch.fill_(1), untouched

    loader = DataLoader(torch.ones(40, 1), num_workers=1, collate_fn=pad, multiprocessing_context="fork")
    assert all(on_bus(batch) and untouched for batch, untouched in loader)
