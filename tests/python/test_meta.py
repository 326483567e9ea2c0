"""Meta tensors and bare storages on their way between processes, and their twins."""

import collections
import gc
import multiprocessing
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.nn import Parameter

import tensorbus
import tensorbus.torch
from samples import describe_all, make_samples, needs_fake_gpus
from support import PATIENCE, Child, becomes_empty
from tensorbus import _native, footprint, storage_id, to_meta


def test_a_terabyte_of_meta_views_costs_nothing_beside_a_real_tensor(bus, carry):
    def make():
        huge = torch.empty(1 << 20, 1 << 18, device="meta")
        return huge, huge.T, huge[5, 7:], torch.empty_like(huge), torch.arange(3)

    huge, turned, row, unrelated, real = carry(make)
    assert huge.untyped_storage() is turned.untyped_storage() is row.untyped_storage()
    assert storage_id(huge) != storage_id(unrelated)
    assert huge.untyped_storage().nbytes() == unrelated.untyped_storage().nbytes() == 1 << 40
    assert real.tolist() == [0, 1, 2]
    assert bus.stats()["live_bytes"] == 24


def odd_views(device):
    base = torch.empty(4, 6, dtype=torch.complex64, device=device)
    return {
        "offset": base[1:, ::2].T,
        "start of a larger storage": torch.empty(9, device=device)[:2],
        "empty with an offset": base[2:, 6:],
        "no storage": torch.empty(0, 3, device=device),
        "expanded": base[1].expand(3, 6),
        "lazy": base.conj().imag,
        "requires grad": torch.empty(2, device=device, requires_grad=True),
        "parameter": Parameter(base.conj()),
        "integer parameter": Parameter(torch.empty(0, dtype=torch.int8, device=device), requires_grad=False),
    }


def details(views):
    return {
        name: (
            *(type(view), str(view.device), view.dtype, view.shape, view.stride(), view.storage_offset()),
            *(view.is_conj(), view.is_neg(), view.requires_grad, isinstance(view, Parameter)),
            view.untyped_storage().nbytes(),
            [other for other in views if views[other].untyped_storage() is view.untyped_storage()],
        )
        for name, view in views.items()
    }


def test_all_about_a_meta_tensor_survives(carry):
    assert details(carry(lambda: odd_views("meta"))) == details(odd_views("meta"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:3", marks=needs_fake_gpus), "meta"])
def test_all_about_a_fake_tensor_survives(carry, device):
    def make():
        with tensorbus.torch.dry_run():
            return odd_views(device)

    assert details(carry(make)) == details(make())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("count", [0, 6])
def test_a_bare_storage_arrives_as_the_storage_of_its_views(carry, device, count):
    def make():
        base = torch.arange(count, device=device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return base[2:4], base.untyped_storage(), base.storage()

    view, bare, typed = carry(make)
    assert (type(bare), bare.nbytes(), bare.device.type, typed.dtype) == (
        *(torch.UntypedStorage, 8 * count, device, torch.int64),
    )
    # A private storage of no bytes has no address by which its views could be told.
    if count or device == "meta":
        assert bare is typed._untyped_storage is view.untyped_storage()
    assert device == "meta" or bare.tolist()[::8] == list(range(count))


def test_a_bare_storage_is_of_the_framework_that_is_asked_for(bus):
    storage = bus.share(torch.arange(2, dtype=torch.int16)).untyped_storage()
    bus.put("bare", storage, copy=False)
    assert bus.get("bare") is storage
    assert bus.get("bare", framework="tensorbus").id == storage_id(storage)
    assert bus.get("bare", framework="numpy").tolist() == [0, 0, 1, 0]


def test_growth_by_set_keeps_the_identity_and_comes_with_the_next_value(bus):
    small = torch.empty(2, dtype=torch.int64, device="meta")
    bus.put("small", small)

    def grow():
        grown = bus.get("small").set_(small.untyped_storage(), 1, (3, 4), (4, 1))
        bus.put("grown", grown)
        return storage_id(grown)

    assert Child(grow).result() == storage_id(small)
    assert small.untyped_storage().nbytes() == 16
    assert bus.get("small").untyped_storage().nbytes() == small.untyped_storage().nbytes() == 104
    assert bus.get("grown").untyped_storage() is small.untyped_storage()


def jagged_views():
    """Each pair is a base and a view of it."""
    values, offsets = torch.arange(36.0).reshape(6, 6), torch.tensor([0, 1, 4, 6])
    views = {}
    for name, dense in {"leaf": values.clone().requires_grad_(), "plain": values.clone()}.items():
        jagged = torch.nested.nested_tensor_from_jagged(dense[:, 1:5], offsets)
        chains = {
            "dense": dense,
            "from dense": jagged,
            "values": jagged.values(),
            "unsqueezed": jagged.unsqueeze(-1),
            "chunk": jagged.chunk(2, -1)[1],
            "heads": jagged.unflatten(-1, (2, 2)).transpose(1, 2),
            "chain": torch.nested.nested_tensor_from_jagged(jagged.unsqueeze(-1).values()[:, 1:], offsets),
        }
        views |= {
            f"{name} {chain}": view if view.is_leaf else view.detach() for chain, view in chains.items()
        }
    views["leaf view"] = torch.nested.nested_tensor_from_jagged(values, offsets).detach().requires_grad_()
    return views


def aliasing(views):
    def storages(view):
        parts = (view.values(), view.offsets()) if view.is_nested else (view,)
        return [part.untyped_storage() for part in parts]

    numbers = collections.defaultdict(lambda: len(numbers))
    return {name: [numbers[storage] for storage in storages(view)] for name, view in views.items()}


def test_jagged_views_share_their_values_and_offsets_after_arrival(carry):
    got, expected = carry(jagged_views), jagged_views()
    assert describe_all(got) == describe_all(expected)
    assert aliasing(got) == aliasing(expected) == aliasing(to_meta(expected))
    assert torch.equal((got["leaf from dense"] + got["plain from dense"]).values(), 2 * got["plain values"])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_jagged_tensors_with_one_offsets_add_across_messages_and_back_home(bus, device):
    offsets = bus.share(torch.tensor([0, 1, 4], device=device))
    mine = torch.nested.nested_tensor_from_jagged(torch.ones(4, 2, device=device), offsets)
    bus.put("first", mine)
    bus.put("second", mine * 2)
    assert (mine + bus.get("second")).shape == mine.shape
    assert Child(lambda: (bus.get("first") + bus.get("second")).values().shape).result() == (4, 2)


def test_twins_have_the_layouts_and_the_aliasing_of_real_tensors():
    assert details(to_meta(odd_views("cpu"))) == details(odd_views("meta"))
    samples = {name: sample for name, sample in make_samples().items() if "nested" not in name}
    for name, twin in to_meta(samples).items():
        real = samples[name]
        assert (twin.is_meta, type(twin), twin.layout, twin.dtype) == (
            True,
            type(real),
            real.layout,
            real.dtype,
        )


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_twin_is_one_storage_while_it_is_used_and_keeps_nothing_alive(bus, is_shared):
    entries = _native.twin_count()
    real = bus.share(torch.ones(8)) if is_shared else torch.ones(8)
    first = to_meta(real[2:])
    assert to_meta([real.untyped_storage()]) == [first.untyped_storage()]
    assert to_meta(first) is first
    gone = weakref.ref(first.untyped_storage())
    del first
    assert (gone(), _native.twin_count()) == (None, entries)
    twin, gone = to_meta(real), weakref.ref(real.untyped_storage())
    assert _native.twin_count() == entries + 1
    del real
    assert (gone(), _native.twin_count()) == (None, entries)
    bus.put("twin", twin)
    assert bus.get("twin").untyped_storage() is twin.untyped_storage()
    bus.delete("twin")
    del twin
    assert becomes_empty(bus)


def test_twins_alias_across_frameworks_and_a_module_is_copied(bus):
    shared, private = bus.zeros((4, 6), "int16"), np.zeros((4, 6), np.int16)
    own, from_torch, from_numpy, row, column = to_meta(
        [shared, shared.torch()[1], shared.numpy().T, private[2], private[::-1, 1]]
    )
    assert own.storage == from_numpy.storage != row.storage == column.storage == to_meta(private).storage
    assert own.torch().untyped_storage() is from_torch.untyped_storage()
    assert (column.device, column.strides, column.offset, column.storage.nbytes) == ("meta", (-6,), 19, 48)

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    twin = to_meta(model)
    assert twin[1].weight is twin[0].weight
    assert (footprint(model), footprint(twin)) == ({"cpu": 72}, {"meta": 72})


@pytest.fixture(params=["name", "channel", "topic", "ticket", "queue"])
def carry(request, bus):
    """Receives, by each route, what another process makes."""
    if request.param == "queue":
        request.getfixturevalue("installed")
    queue, channel, subscription = (
        multiprocessing.SimpleQueue(),
        bus.channel("route"),
        bus.subscribe("route", overflow="drop_oldest"),
    )
    send, receive = {
        "name": (lambda value: bus.put("route", value), lambda: bus.get("route")),
        "channel": (channel.send, lambda: channel.recv(PATIENCE)),
        "topic": (lambda value: bus.publish("route", value), lambda: subscription.recv(PATIENCE)),
        "ticket": (lambda value: queue.put(bus.ticket(value)), lambda: bus.redeem(queue.get())),
        "queue": (queue.put, queue.get),
    }[request.param]

    def carry(make):
        Child(lambda: send(make())).result()
        return receive()

    return carry


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    "make",
    [
        np.ones,
        torch.ones,
        lambda size: torch.ones(size).numpy(),
        lambda size: tensorbus.connect().zeros(size).torch(),
    ],
)
def test_twins_of_one_live_storage_alias_across_messages_and_go_with_it(bus, make):
    def receive():
        whole, part = plans.recv_many(2, framework="tensorbus")
        return whole.storage == part.storage

    gc.collect()  # The fork would register the plans of earlier tests too.
    plans, real = bus.channel("plans"), make(4)
    plans.send(to_meta(real))
    plans.send(to_meta(real[1:]))
    assert Child(receive).result()
    del real
    assert becomes_empty(bus)


def test_a_storage_keeps_its_identity_though_garbage_had_its_object(bus):
    real, meta = torch.ones(4), torch.empty(4, device="meta")
    twin = to_meta(real)
    bus.put("meta", meta)
    garbage = [real.untyped_storage(), meta.untyped_storage()]
    garbage.append(garbage)
    del garbage
    gc.collect()
    assert to_meta(real).untyped_storage() is twin.untyped_storage()
    assert bus.get("meta").untyped_storage() is meta.untyped_storage()


def test_a_received_storage_outlasts_the_tensor_that_kept_its_object(bus):
    tensor = bus.share(torch.ones(4, dtype=torch.uint8))
    bus.put("storage", tensor.untyped_storage())
    storage = bus.get("storage")
    del tensor
    assert storage.tolist() == [1, 1, 1, 1]


def test_a_tensor_and_its_array_have_one_twin():
    real = torch.ones(4)
    twin, of_array = to_meta([real, real[1:].numpy()])
    assert (of_array.torch().untyped_storage() is twin.untyped_storage(), of_array.offset) == (True, 1)
