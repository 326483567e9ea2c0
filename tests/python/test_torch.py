import threading
import weakref

import pytest
import torch

import tensorbus
import tensorbus.torch
from samples import describe_all, make_samples
from support import Child, becomes_empty, on_bus
from tensorbus import storage_id


def test_every_kind_of_tensor_arrives_as_sent(from_child):
    assert describe_all(from_child(make_samples)) == describe_all(make_samples())


def test_every_kind_of_tensor_is_sent_on_without_a_copy(bus, from_child):
    reader = Child(lambda: describe_all(bus.get("samples", timeout=None)))
    samples = from_child(make_samples)
    # torch keeps the geometry of a strided nested tensor in memory of its own.
    bus.put("dense", {name: tensor for name, tensor in samples.items() if "nested" not in name}, copy=False)
    bus.put("samples", samples)
    assert reader.result() == describe_all(make_samples())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("rows", [4, 0])
def test_one_storage_id_is_one_untyped_storage_across_messages(bus, device, rows):
    def send_views():
        base = bus.share(torch.zeros(rows, 6, device=device))
        bus.put("whole", base)
        bus.channel("jobs").send([base[1:].T, base.view(torch.int16), torch.zeros(rows, 6, device=device)])

    Child(send_views).result()
    whole = bus.get("whole")
    part, shorts, unrelated = tensorbus.connect().channel("jobs").recv(0)
    assert whole.untyped_storage() is part.untyped_storage() is shorts.untyped_storage()
    assert whole.untyped_storage() is bus.get("whole").untyped_storage()
    assert whole.untyped_storage() is not unrelated.untyped_storage()


def test_a_meta_storage_keeps_its_identity_from_its_first_send(bus):
    base = torch.empty(2**38, device="meta")
    assert storage_id(base) is None
    bus.put("first", base[:5])
    bus.put("second", base[5:])
    assert bus.get("first").untyped_storage() is bus.get("second").untyped_storage() is base.untyped_storage()
    assert bus.stats()["reserved_bytes"] == 0


def test_threads_that_receive_one_storage_get_one_object(bus):
    Child(lambda: bus.put("name", [torch.ones(2) for _ in range(2000)])).result()
    results = []
    threads = [threading.Thread(target=lambda: results.append(bus.get("name"))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len({id(tensor.untyped_storage()) for result in results for tensor in result}) == 2000


def test_a_tensor_that_is_sent_twice_is_one_object(from_child):
    def make():
        tied, sparse = torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse()
        return [tied, {"again": tied}, tied.detach(), sparse, sparse]

    tied, holder, alias, sparse, sparse_again = from_child(make)
    assert tied is holder["again"]
    assert sparse is sparse_again
    assert alias is not tied
    assert alias.untyped_storage() is tied.untyped_storage()


def test_jagged_tensors_that_shared_offsets_can_still_be_added(from_child):
    def make():
        first = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=torch.jagged)
        return first, first * 2

    first, second = from_child(make)
    assert (first + second).values().eq(3).all()


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: torch.ones(2, requires_grad=True) * 2, tensorbus.InvalidArgument, "no leaf"),
        (lambda: torch.ones(2).as_subclass(Subclass), TypeError, "Subclass"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), TypeError, "qint8"),
    ],
)
def test_what_would_lose_its_meaning_is_refused(bus, make, error, cause):
    with pytest.raises(error, match=rf"value\[0\].*{cause}"):
        bus.put("name", [make()])


@pytest.mark.parametrize("nbytes", [0, 3999])
def test_a_tensor_whose_storage_has_shrunk_is_refused(bus, nbytes):
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(nbytes)
    with pytest.raises(tensorbus.InvalidArgument, match="outside its storage"):
        bus.put("name", tensor)


@pytest.mark.usefixtures("no_collector")
def test_memory_comes_back_with_the_last_view(bus, from_child):
    samples = from_child(make_samples)
    storage = weakref.ref(samples["transposed"].untyped_storage())
    del samples
    assert storage() is None
    assert becomes_empty(bus)


def test_share_moves_storages_in_place(bus):
    model, base = torch.nn.BatchNorm1d(2), torch.arange(4.0)
    view = base[2:]
    value = {"model": model, "base": base}
    assert tensorbus.torch.share_(value, bus) is value
    assert all(on_bus(tensor) for tensor in [view, *model.state_dict().values()])
    bus.put("base", base, copy=False)
    Child(lambda: bus.get("base").add_(1).tolist()).result()
    assert view.tolist() == [3, 4]
    assert bus.get("base").untyped_storage() is view.untyped_storage()


def test_share_leaves_a_storage_that_torch_has_shared(bus):
    assert not on_bus(tensorbus.torch.share_(torch.ones(2).share_memory_(), bus))
