"""What the bus cannot take goes torch's own way."""

import ctypes

import pytest
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader

import tensorbus.torch
from support import MIB, PATIENCE, Child, on_bus, run_python

pytestmark = pytest.mark.usefixtures("installed")


class Subclass(torch.Tensor):
    pass


def through_a_child(value, change=None):
    ours, theirs = mp.Pipe()

    def echo():
        received = theirs.recv()
        theirs.send(change(received) if change else received)
        theirs.recv()

    child = Child(echo)
    ours.send(value)
    assert ours.poll(PATIENCE)
    answer = ours.recv()
    ours.send("done")
    child.result()
    return answer


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage)")
def test_quantized_tensors_and_subclasses_arrive():
    quantized = torch.quantize_per_tensor(torch.tensor([0.5, 1.0]), 0.5, 3, torch.quint8)
    answer = through_a_child([quantized, torch.arange(2).as_subclass(Subclass)])
    # torch's own sharing drops the scale and the zero point.
    assert (answer[0].dtype, answer[0].int_repr().tolist()) == (torch.quint8, [4, 5])
    assert (type(answer[1]), answer[1].tolist()) == (Subclass, [0, 1])


def test_a_storage_that_torch_has_shared_stays_where_it_is():
    tensor = torch.zeros(2)
    tensor.untyped_storage()._share_fd_cpu_()
    address = tensor.data_ptr()
    through_a_child([tensor.share_memory_(), torch.ones(2)], lambda both: both[0].add_(both[1]))
    assert (tensor.tolist(), tensor.data_ptr(), tensor.is_shared()) == ([1, 1], address, True)


@pytest.mark.quota("8MiB")
def test_past_a_full_quota_sharing_goes_on_with_one_warning():
    source = """
        import warnings, torch, torch.multiprocessing as mp, tensorbus.torch
        tensorbus.torch.install()
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "tensorbus" in str(message) and print(message)
        tensors = [torch.zeros(1 << 20) for _ in range(5)]
        with mp.get_context("fork").Pool(1) as pool:
            pool.apply(torch._foreach_add_, (tensors, 1))
        print([(tensor.min().item(), tensorbus.storage_id(tensor) is None) for tensor in tensors[::4]])
    """
    warning, outcome = run_python(source).splitlines()
    assert "leaves some tensors to torch" in warning
    assert "--quota" in warning
    assert outcome == "[(1.0, False), (1.0, True)]"


@pytest.mark.quota("8MiB")
def test_a_loader_goes_on_past_a_full_quota():
    rows = torch.arange(24.0).unsqueeze(1).expand(24, MIB // 4)
    batches = list(DataLoader(rows, batch_size=2, num_workers=2))
    assert torch.equal(torch.cat(batches), rows)
    assert {on_bus(batch) for batch in batches} == {True, False}


def test_an_older_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1+cu126")
    with pytest.raises(tensorbus.Unavailable, match=r"torch 2\.8 or later, and this is 2\.7\.1"):
        tensorbus.torch.install()


def test_the_native_swap_writes_nothing_unless_release_and_layout_are_known():
    class Misfit:
        def __init__(self, storage):
            self.fields = (ctypes.c_int64 * 16)(0, 0, 0, storage.data_ptr())
            self._cdata = ctypes.addressof(self.fields)
            self.data_ptr, self.nbytes = storage.data_ptr, storage.nbytes

    first, second = torch.ones(2), torch.zeros(3)
    storages = first.untyped_storage(), second.untyped_storage()
    misfit = Misfit(storages[1])
    fields = list(misfit.fields)
    for other, release, cause in (
        (storages[1], (2, 7), "release"),
        (storages[1], (2, 12), "release"),
        (misfit, (2, 8), "build"),
    ):
        with pytest.raises(tensorbus.Unavailable, match=cause):
            tensorbus._native.swap_torch_bytes(storages[0], other, release)
    assert (first.tolist(), second.tolist(), list(misfit.fields)) == ([1, 1], [0, 0, 0], fields)


@pytest.mark.quota("8MiB")
@pytest.mark.filterwarnings("ignore:tensorbus leaves")
def test_the_report_says_what_went_on_the_bus_and_why_the_rest_did_not():
    def exchange():
        ours, theirs = mp.Pipe()
        shared_by_torch = torch.ones(2)
        shared_by_torch.untyped_storage()._share_fd_cpu_()
        ours.send([torch.ones(2), torch.ones(3), shared_by_torch, torch.ones(4 * MIB)])
        theirs.recv()
        return tensorbus.report()

    report = Child(exchange).result()
    assert report.sent == report.received == {"tensors": 2, "arrays": 0}
    assert str(report).splitlines() == [
        "sent on the bus: 2 tensors, 0 arrays",
        "received on the bus: 2 tensors, 0 arrays",
        "fell back, 1 in all: a tensor was in torch's shared memory already, as a batch past the quota is",
        "fell back, 1 in all: the broker's quota, or a limit of the system, left no room",
    ]
