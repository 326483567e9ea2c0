import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

import tensorbus
from support import MIB, PATIENCE, START_METHODS, becomes_empty, on_bus

pytestmark = pytest.mark.usefixtures("installed")


class Rows(Dataset):
    def __init__(self, count, width=3):
        self.count, self.width = count, width

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"row": torch.full((self.width,), float(index)), "index": index, "name": str(index)}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (torch.tensor([index]) for index in range(worker.id, 10, worker.num_workers))


def indexes(batches):
    return [int(index) for batch in batches for index in batch["row"][:, -1]]


@pytest.mark.parametrize("method", START_METHODS)
def test_batches_arrive_on_the_bus_in_every_epoch(bus, method):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    loader = DataLoader(Rows(20), batch_size=3, **options)
    epochs = [list(loader), list(loader)]
    assert [indexes(epoch) for epoch in epochs] == [list(range(20))] * 2
    assert all(on_bus(batch["row"]) and on_bus(batch["index"]) for batch in epochs[1])
    del loader, epochs
    assert becomes_empty(bus)


def test_an_iterable_dataset_works():
    assert torch.cat(list(DataLoader(Stream(), batch_size=None, num_workers=2))).tolist() == list(range(10))


def test_the_stock_collate_writes_straight_into_memory_that_is_reused(bus):
    def collate(samples):
        batch = default_collate(samples)
        return batch | {"was on the bus": on_bus(batch["row"])}

    most_reserved = 0
    for batch in DataLoader(
        Rows(400, MIB // 4), batch_size=4, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    ):
        assert batch["was on the bus"]
        assert batch["row"].eq(batch["index"].unsqueeze(1)).all()
        most_reserved = max(most_reserved, bus.stats()["reserved_bytes"])
    assert most_reserved <= 100 * MIB


def test_a_custom_collate_may_make_sparse_and_nested_batches():
    def collate(samples):
        rows = [sample["row"][: sample["index"]] for sample in samples]
        jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
        return jagged, torch.nested.nested_tensor(rows), jagged.to_padded_tensor(0).to_sparse_csr()

    ((jagged, nested, sparse),) = DataLoader(
        Rows(3), batch_size=3, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    )
    assert [row.tolist() for row in jagged] == [row.tolist() for row in nested] == [[], [1], [2, 2]]
    assert sparse.to_dense().tolist() == [[0, 0], [1, 0], [2, 2]]


@pytest.mark.parametrize("persistent", [False, True])
def test_an_abandoned_epoch_leaks_nothing(bus, persistent):
    loader = DataLoader(Rows(100), num_workers=2, prefetch_factor=8, persistent_workers=persistent)
    for _ in range(2):
        assert indexes([next(iter(loader))]) == [0]
    del loader
    assert becomes_empty(bus)


@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (threading.Lock, TypeError, "cannot pickle"),
        (lambda: torch.ones(1, requires_grad=True) * 2, RuntimeError, "non-leaf"),
    ],
)
def test_a_failure_in_a_worker_is_raised_in_its_batchs_place(spoil, error, cause):
    def collate(samples):
        return spoil() if samples[0]["index"] == 1 else default_collate(samples)

    batches = iter(
        DataLoader(
            Rows(3), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=PATIENCE
        )
    )
    assert indexes([next(batches)]) == [0]
    with pytest.raises(error, match=cause):
        next(batches)
    assert indexes(batches) == [2]


def test_a_killed_worker_is_an_error_and_leaks_nothing(bus):
    def collate(samples):
        batch = default_collate(samples)
        return os._exit(1) if samples[0]["index"] == 4 else batch

    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        indexes(DataLoader(Rows(20), num_workers=1, collate_fn=collate, multiprocessing_context="fork"))
    assert becomes_empty(bus)


def test_a_lost_broker_is_an_error(broker):
    batches = iter(DataLoader(Rows(100), num_workers=2, timeout=PATIENCE))
    next(batches)
    broker.kill()
    with pytest.raises(tensorbus.BrokerLost):
        list(batches)


def test_large_batches_need_no_room_in_dev_shm():
    source = """
        import os, torch, tensorbus.torch
        tensorbus.torch.install()
        rows = torch.arange(400.0).unsqueeze(1).expand(400, 16 << 20)
        used = []
        loader = torch.utils.data.DataLoader(rows, batch_size=2, num_workers=4, prefetch_factor=1)
        for number, batch in enumerate(loader):
            assert batch.nbytes == 128 << 20
            assert batch[:, ::1021].eq(torch.tensor([[2 * number], [2 * number + 1]])).all()
            shm = os.statvfs("/dev/shm")
            used.append((shm.f_blocks - shm.f_bfree) * shm.f_bsize)
        # The locks of the loader's queues take a page each.
        print(len(used), max(used) < 1 << 20)
    """
    as_root = ["unshare", "--mount"] + ["--map-root-user"] * (os.getuid() != 0)
    if subprocess.run([*as_root, "true"], check=False).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    small_shm = ["sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    command = [*as_root, *small_shm, sys.executable, "-c", textwrap.dedent(source)]
    assert subprocess.check_output(command, text=True) == "200 True\n"
