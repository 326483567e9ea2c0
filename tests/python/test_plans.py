"""Fake tensors, dry runs, and materializing."""

import collections
import contextlib
import functools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import Parameter

import tensorbus
from samples import describe_all, make_samples, needs_fake_gpus
from support import MIB, Broker, Child, becomes_empty, on_bus, run_python
from tensorbus import footprint, storage_id
from tensorbus.torch import dry_run


def test_a_fake_tensor_arrives_in_the_active_mode_or_the_default_one_and_operators_work(bus):
    def put():
        with FakeTensorMode():
            base = torch.empty(4, 6, device="cuda:42")
            bus.put("fake", [base, base.t()])

    Child(put).result()
    base, turned = bus.get("fake")
    product = base @ bus.get("fake")[1]
    assert (type(product), product.shape, product.device) == (FakeTensor, (4, 4), torch.device("cuda:42"))
    assert base.untyped_storage() is turned.untyped_storage() is base.view(-1).untyped_storage()
    assert product.untyped_storage() is not base.untyped_storage()
    with FakeTensorMode() as mode:
        again, _ = bus.get("fake")
        assert (again + torch.ones(6, device="cuda:42")).fake_mode is mode is not base.fake_mode
    assert again.untyped_storage() is base.untyped_storage()


@needs_fake_gpus
def test_a_process_that_never_entered_a_mode_can_use_a_fake_tensor(bus):
    with dry_run():
        bus.put("fake", Parameter(torch.empty(4, 6, device="cuda:1")))
    source = (
        "import tensorbus; print(tensorbus.connect().get('fake').detach()[1:].t().contiguous().sum(0).device)"
    )
    assert run_python(source) == "cuda:1\n"


def test_user_code_sees_the_logical_device_and_code_that_wants_bytes_gets_an_error(bus):
    with dry_run():
        plan, far = bus.empty(4, device="cpu"), bus.empty(4, device="cuda:300")
    assert (plan.device, far.device, far.storage.device) == ("cpu", "cuda:300", "meta")
    assert (type(plan.torch()), plan.torch().device.type) == (FakeTensor, "cpu")
    for take_bytes in plan.numpy, plan.__dlpack__, lambda: memoryview(plan):
        with pytest.raises((tensorbus.InvalidArgument, BufferError), match="meta"):
            take_bytes()
    with pytest.raises(tensorbus.InvalidArgument, match="cuda:300"):
        far.torch()


def test_symbolic_sizes_are_refused(bus):
    symbolic = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.empty(4, 6), static_shapes=False)
    for value in symbolic, Parameter(symbolic):
        with pytest.raises(tensorbus.InvalidArgument, match=r"value\['w'\].*symbolic"):
            bus.put("fake", {"w": value})
    with pytest.raises(tensorbus.InvalidArgument, match="symbolic"):
        footprint(symbolic)


def test_real_tensors_stay_real_on_their_way_through_a_dry_run(bus):
    samples = make_samples()
    with dry_run():
        bus.put("samples", samples)
        got = bus.get("samples")
    assert describe_all(got) == describe_all(samples)


def test_a_dry_run_changes_no_real_byte(bus):
    real = bus.share(Parameter(torch.ones(4), requires_grad=False))
    with dry_run():
        real.mul_(0), real.add_(real), real.zero_(), torch.sub(real, 1, out=real)
        assert type(real * 2) is FakeTensor
    assert real.tolist() == [1] * 4


def test_threads_and_forked_children_share_the_default_mode(bus):
    def plan_and_receive(_):
        with dry_run():
            mine = [torch.ones(2, device="cuda:1") + 1 for _ in range(50)]
        return {str(fake.device) for fake in mine + bus.get("fakes")}

    with dry_run():
        bus.put("fakes", [Parameter(torch.ones(2, device="cuda:1")) for _ in range(100)])
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(plan_and_receive, range(16))
        children = [Child(lambda: {str(bus.get("fakes")[0].device)}) for _ in range(4)]
        assert [*results, *(child.result() for child in children)] == [{"cuda:1"}] * 20


def test_a_jagged_tensor_can_be_planned_and_sent(bus):
    with dry_run():
        rows = torch.nested.nested_tensor_from_jagged(torch.ones(6, 3), torch.tensor([0, 2, 6]))
        bus.put("rows", [rows, rows * 2])
    first, second = bus.get("rows")
    assert footprint(first + second) == {"cpu": 6 * 3 * 4 + 3 * 8}


def test_a_modules_plain_attributes_are_planned_too_and_no_container_is_skipped(bus):
    with dry_run():
        model = torch.nn.Linear(2, 2, bias=False)
        model.row, model.scaled = model.weight.detach()[1], model.weight * 2
    model.real = torch.ones(1)
    first, again = bus.materialize([model, model])
    assert (first is again, first.real is model.real, on_bus(first.scaled)) == (True, True, True)
    assert first.row.untyped_storage() is first.weight.untyped_storage()
    assert footprint(model) == footprint(first) == {"cpu": 16 + 16 + 4}
    for call in footprint, tensorbus.to_meta, bus.materialize:
        with pytest.raises(TypeError, match="generator"):
            call(model.parameters())


@needs_fake_gpus
def test_a_dry_run_takes_no_memory_is_for_one_thread_and_ends_with_an_exception(bus):
    def is_real():
        return type(torch.ones(1)) is torch.Tensor, bus.empty(1).storage.device == "cpu"

    def plan_and_fail():
        with dry_run():
            with dry_run():
                model = torch.nn.Linear(1 << 20, 1 << 20, bias=False).to("cuda:3", torch.float16)
            cache = bus.zeros(1 << 40, "int8", "cuda:42")
            value = [model, model.weight.t(), cache, cache.torch(), torch.ones(3), np.ones(2)[1:]]
            assert footprint(value) == {"cuda:3": 2 << 40, "cuda:42": 1 << 40, "cpu": 12 + 16}
            assert bus.stats()["reserved_bytes"] == 0
            other = threading.Thread(target=lambda: seen.append(is_real()))
            other.start()
            other.join()
            seen.append(is_real())
            raise ZeroDivisionError

    seen = []
    with pytest.raises(ZeroDivisionError):
        plan_and_fail()
    assert [*seen, is_real()] == [(True, True), (False, False), (True, True)]


@pytest.mark.parametrize("has_a_group", [False, True])
def test_collectives_on_fake_tensors_do_nothing(monkeypatch, has_a_group):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def plan():
        real, gathered = torch.ones(2), [torch.zeros(2)]
        if has_a_group:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with dry_run():
            fake, larger = torch.ones(2, device="cuda:42"), torch.ones(8, device="cuda:42")
            assert dist.all_reduce(fake) is dist.broadcast(fake, 3) is dist.send(fake, 3) is None
            assert dist.all_gather([fake, fake], fake) is dist.reduce_scatter(fake, [fake, fake]) is None
            assert dist.all_to_all_single(larger, larger, async_op=True).wait()
            assert dist.irecv(fake, 3).wait()
            assert dist.recv(fake, 3) == 3
            if has_a_group:
                dist.all_gather(gathered, real)
        return gathered[0].tolist(), dist.is_initialized()

    assert Child(plan).result() == ([has_a_group] * 2, has_a_group)


Parts = collections.namedtuple("Parts", "state others")


@pytest.mark.usefixtures("no_collector")
def test_materializing_keeps_the_structure_and_memory_goes_with_the_plan(bus):
    with dry_run():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
    meta, mine = torch.empty(4, 6, device="meta"), torch.ones(2)
    others = (meta.T[1:], meta.untyped_storage(), bus.empty(3, device="meta"), mine, "text")
    state, (view, bare, own, same, text) = real = bus.materialize(
        Parts(model.state_dict(keep_vars=True), others)
    )
    assert (type(real), state._metadata, same is mine, text) == (
        Parts,
        model.state_dict()._metadata,
        True,
        "text",
    )
    assert state["0.weight"] is state["1.weight"]
    assert (type(state["0.bias"]), state["0.bias"].requires_grad, on_bus(state["0.bias"])) == (
        Parameter,
        True,
        True,
    )
    assert (view.stride(), view.storage_offset(), view.untyped_storage()) == ((1, 6), 1, bare)
    assert (view.count_nonzero(), own.numpy().tolist()) == (0, [0, 0, 0])

    Child(lambda plan=model: bus.materialize(plan)[1].bias.detach().fill_(7).tolist()).result()
    assert bus.materialize(model)(torch.ones(2)).tolist() == state["1.bias"].tolist() == [7, 7]
    del model, meta, others, state, view, bare, own, real
    assert becomes_empty(bus)


def test_a_sparse_or_jagged_plan_is_materialized_by_its_parts(bus):
    samples = {name: make_samples()[name] for name in ("coo", "csr", "jagged")}
    real = bus.materialize(tensorbus.to_meta(samples))
    for name, tensor in real.items():
        assert (tensor.device.type, tensor.layout, on_bus(tensor)) == ("cpu", samples[name].layout, True)
    assert footprint(real) == footprint(samples)


@pytest.mark.quota("16MiB")
def test_what_cannot_be_materialized_says_why_and_binds_nothing(bus):
    small = torch.empty(4, device="meta")
    with dry_run():
        far = torch.empty(4, device="cuda:42")
    with pytest.raises(tensorbus.OutOfMemory, match="16 MiB"):
        bus.materialize([small, torch.empty(16 * MIB, device="meta")])
    with pytest.raises(tensorbus.Unavailable, match="cuda:42"):
        bus.materialize([small, far])
    assert bus.stats()["live_bytes"] == 0
    assert storage_id(bus.materialize(far, "cpu")) == storage_id(bus.materialize(far.view(2, 2), "cpu"))
    bus.materialize(small)
    with pytest.raises(tensorbus.InvalidArgument, match="bound to 16 bytes"):
        bus.materialize(small.new_empty(0).set_(small.untyped_storage(), 0, (5,), (1,)))


def test_memory_that_several_objects_have_counts_once():
    array, tensor = np.ones(1000, "float32"), torch.ones(500)
    views = [array, torch.from_numpy(array), torch.from_numpy(array[10:]), np.frombuffer(array.data, "uint8")]
    assert footprint(views) == {"cpu": 4000}
    assert footprint([tensor[:2].numpy()]) == footprint([tensor, tensor.numpy()]) == {"cpu": 2000}
    assert footprint([*views, tensor.numpy(), array.copy()]) == {"cpu": 10_000}


HIDING_PLACES = {
    "list": (lambda tensor: [tensor], lambda place: place[0]),
    "nested": (lambda tensor: {"a": ({1: tensor},)}, lambda place: place["a"][0][1]),
    "object": (lambda tensor: types.SimpleNamespace(all=[tensor]), lambda place: place.all[0]),
    "partial": (lambda tensor: functools.partial(torch.add, tensor), lambda place: place.args[0]),
    "module": (lambda tensor: [torch.nn.ParameterList([tensor])], lambda place: place[0][0]),
}


@pytest.mark.parametrize("in_a_module", [False, True])
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_no_tensor_is_missed_wherever_it_is_kept(bus, place, in_a_module):
    hide, find = HIDING_PLACES[place]
    plan = torch.nn.Identity() if in_a_module else types.SimpleNamespace()
    plan.place = hide(torch.empty(5, device="meta"))
    real = bus.materialize(plan)
    assert (on_bus(find(real.place)), find(real.place).tolist(), find(plan.place).is_meta) == (
        True,
        [0] * 5,
        True,
    )
    assert (footprint(plan), footprint(real)) == ({"meta": 20}, {"cpu": 20})
    assert find(tensorbus.to_meta(real).place).is_meta


def test_a_meta_tensor_that_a_function_would_keep_is_refused_before_anything_is_bound(bus):
    module = torch.nn.PReLU(device="meta")
    weight = module.weight
    module.scale = lambda x: x * weight
    with pytest.raises(tensorbus.InvalidArgument, match="a function in a PReLU keeps a meta tensor"):
        bus.materialize(module)
    assert bus.stats()["live_bytes"] == 0


def planned(make, mode=contextlib.nullcontext):
    with mode(), dry_run():
        return make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: planned(lambda: torch.zeros(2)),
        lambda: planned(lambda: torch.zeros(2), FakeTensorMode),
        lambda: planned(lambda: torch.nn.PReLU(2)).double().weight.data,
        lambda: tensorbus.to_meta(torch.ones(2)),
    ],
    ids=["dry run", "own mode", "changed afterwards", "twin"],
)
def test_forked_workers_materialize_one_plan(bus, make):
    plan = make()
    for count in 1, 2:
        assert Child(lambda: tensorbus.connect().materialize(plan).add_(1).tolist()).result() == [count] * 2
    assert bus.materialize(plan).tolist() == [2, 2]


def test_a_planner_need_not_connect_before_it_forks_unless_its_workers_use_another_broker(broker):
    other = Broker(f"{broker.socket}.other", "1GiB")
    source = """
        import os, sys, warnings, torch, tensorbus, tensorbus.torch
        warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork")
        with tensorbus.torch.dry_run():
            plan = torch.zeros(1)
        for socket in None, None, sys.argv[1]:
            if os.fork() == 0:
                try:
                    print(tensorbus.connect(socket).materialize(plan).add_(1).item(), flush=True)
                except tensorbus.InvalidArgument as error:
                    print(str(error).rpartition(". ")[2], flush=True)
                os._exit(0)
            os.wait()
    """
    try:
        assert run_python(source, other.socket) == "1.0\n2.0\nConnect there before you fork.\n"
    finally:
        other.kill()


def test_forked_workers_materialize_one_sparse_plan(bus):
    with dry_run():
        plan = torch.sparse_coo_tensor(
            torch.zeros(1, 2, dtype=torch.long), torch.zeros(2), (4,), check_invariants=False
        ).clone()
    in_child = Child(lambda: tensorbus.storage_id(bus.materialize(plan))).result()
    assert in_child == tensorbus.storage_id(bus.materialize(plan))
