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
from support import MIB, PATIENCE, on_bus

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


def test_a_second_load_says_why_it_fails():
    data = ForkingPickler.dumps(torch.ones(2))
    pickle.loads(data)
    with pytest.raises(tensorbus.NotFound, match="loads once"):
        pickle.loads(data)


def test_a_log_record_that_does_not_pickle_is_only_reported(capfd):
    queue = mp.Queue()
    queue.put(logging.makeLogRecord({"lock": threading.Lock()}))
    queue.put("next")
    assert queue.get(timeout=PATIENCE) == "next"
    assert "cannot pickle" in capfd.readouterr().err


def test_a_programs_own_worker_loop_still_runs(monkeypatch):
    def own_loop(*arguments):
        ran.set()
        stock(*arguments)

    tensorbus.torch.uninstall()
    stock, ran = worker._worker_loop, mp.Event()
    with monkeypatch.context() as patch:
        patch.setattr(worker, "_worker_loop", own_loop)
        tensorbus.torch.install()
        assert all(on_bus(batch) for batch in DataLoader(range(2), num_workers=1))
        tensorbus.torch.uninstall()
    assert ran.is_set()


def test_a_custom_collate_gets_zeros_to_pad_with():
    def pad(rows):
        batch = torch.FloatTensor(rows[0]._typed_storage()._new_shared(MIB))
        untouched = bool(batch.eq(0).all())
        return batch.fill_(1), untouched

    loader = DataLoader(torch.ones(40, 1), num_workers=1, collate_fn=pad)
    assert all(on_bus(batch) and untouched for batch, untouched in loader)
