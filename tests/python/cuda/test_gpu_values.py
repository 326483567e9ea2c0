"""What torch adds to the promises that tests/cuda/ checks in C++."""

import numpy as np
import pytest
import torch
from torch.nn import Parameter

import tensorbus
import tensorbus.torch
from gpu_support import SORTS, Worker, download, make, queue_delay, uuid_of
from support import PATIENCE, Child, becomes_empty, eventually, on_bus, run_python

GRID = torch.arange(24.0).reshape(4, 6)
ROUTES = ["name", "channel", "topic", "ticket"]
# As text, so that a worker's import of this file does not start CUDA.
needs_two_gpus = pytest.mark.skipif("torch.cuda.device_count() < 2", reason="there is one GPU")


def views_of(grid):
    return {
        "grid": grid,
        "transposed": grid.t(),
        "row": grid[2],
        "halves": grid.view(torch.bfloat16)[1:, ::3],
        "parameter": Parameter(grid),
        "nothing": grid[:0],
    }


def describe(views):
    return {
        name: (type(view), view.dtype, view.stride(), view.storage_offset(), view.requires_grad)
        for name, view in views.items()
    }


def receive_check_and_write(bus, route):
    subscription = bus.subscribe("route", overflow="drop_oldest")
    yield
    if route == "ticket":
        views = bus.redeem(bus.get("ticket"))
    elif route == "name":
        views = bus.get("route")
    else:
        views = (subscription if route == "topic" else bus.channel("route")).recv(0)
    expected = views_of(GRID)
    assert describe(views) == describe(expected)
    for name, view in views.items():
        assert view.device == torch.device("cuda:0")
        assert view.untyped_storage() is views["grid"].untyped_storage()
        assert torch.equal(download(view), expected[name])
    views["row"].copy_(torch.full((6,), -1.0))
    yield tensorbus.storage_id(views["row"])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("sort", [*SORTS, "private"])
def test_views_arrive_as_views_of_one_storage_and_only_private_memory_is_copied(bus, sort, route):
    receiver = Worker(receive_check_and_write, route)
    next(receiver)
    grid = make(bus, sort, GRID)
    {
        "name": lambda value: bus.put("route", value),
        "channel": lambda value: bus.channel("route").send(value),
        "topic": lambda value: bus.publish("route", value),
        "ticket": lambda value: bus.put("ticket", bus.ticket(value)),
    }[route](views_of(grid))
    is_shared = sort != "private"
    assert (next(receiver) == tensorbus.storage_id(grid)) == is_shared
    assert grid[2].tolist() == ([-1] * 6 if is_shared else GRID[2].tolist())


def forward_a_slice(bus):
    bus.put("slice", bus.get("whole")[1:3])
    yield


def read_name(bus, name):
    tensor = bus.get(name, framework="torch")
    while True:
        yield tensor.tolist()


@pytest.mark.parametrize("sort", SORTS)
def test_a_receiver_forwards_to_a_third_process_and_the_creator_gets_its_own_storage(bus, sort):
    grid = make(bus, sort, GRID)
    bus.put("whole", grid)
    forwarder = Worker(forward_a_slice)
    next(forwarder)
    forwarder.kill()
    third = Worker(read_name, "slice")
    assert next(third) == GRID[1:3].tolist()
    grid.copy_(-GRID)
    assert next(third) == (-GRID)[1:3].tolist()
    assert bus.get("slice").untyped_storage() is grid.untyped_storage()


def answer_with_last_elements(bus):
    answers = bus.channel("answers")
    for tensor in bus.channel("rounds"):
        answers.send(tensor[-1].item())
    yield


@pytest.mark.parametrize("sort", [*SORTS, "private"])
def test_a_receiver_sees_the_writes_that_were_queued_on_the_current_stream_at_each_send(bus, sort):
    rounds, answers = bus.channel("rounds"), bus.channel("answers")
    reader = Worker(answer_with_last_elements)
    reader.resume()
    sources = torch.arange(100).repeat_interleave(1000).reshape(100, 1000).cuda()
    buffer = make(bus, sort, torch.full((1000,), -1))
    with torch.cuda.stream(torch.cuda.Stream()):
        for number, source in enumerate(sources):
            queue_delay(1000)
            rounds.send(buffer.copy_(source))
            assert answers.recv(PATIENCE) == number


@pytest.mark.usefixtures("no_collector")
def test_torch_reuses_lent_memory_only_after_the_last_holder_has_gone(bus):
    before = torch.cuda.memory_allocated()
    private = GRID.cuda()
    address, row = private.data_ptr(), private[1]
    bus.put("lent", tensorbus.torch.share_(private, bus))
    assert (private.data_ptr(), on_bus(row)) == (address, True)
    reader = Worker(read_name, "lent")
    next(reader)
    bus.delete("lent")
    del private, row
    torch.cuda.empty_cache()
    others = [(-GRID).cuda() for _ in range(10)]
    assert next(reader) == GRID.tolist()
    del others
    reader.kill()
    assert eventually(lambda: torch.cuda.memory_allocated() == before)
    assert becomes_empty(bus)


def test_a_modules_storages_are_lent_in_place_and_tied_weights_stay_tied(bus):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    tensorbus.torch.share_(model.cuda(), bus)
    bus.put("model", model.state_dict(), copy=False)
    got = bus.get("model", framework="tensorbus")
    assert got["0.weight"].storage == got["1.weight"].storage != got["0.bias"].storage
    assert all(tensor.storage.borrowed for tensor in got.values())
    (gpu,) = bus.stats()["devices"]
    assert (gpu["uuid"], gpu["borrowed_bytes"], gpu["reserved_bytes"]) == (uuid_of(0), 15 * 4, 0)


def put_grid(bus, sort):
    bus.put("grid", make(bus, sort, GRID))
    yield


def test_owned_memory_outlives_its_creator(bus):
    creator = Worker(put_grid, "owned")
    next(creator)
    creator.kill()
    grid = bus.get("grid")
    assert (tensorbus.is_valid(grid), grid.tolist()) == (True, GRID.tolist())


def test_borrowed_memory_ends_with_its_lender_and_holders_can_tell(bus):
    lender = Worker(put_grid, "borrowed")
    next(lender)
    grid = bus.get("grid")
    assert tensorbus.is_valid(grid)
    lender.kill()
    assert not tensorbus.is_valid(grid)
    with pytest.raises(tensorbus.OwnerGone, match=uuid_of(0)):
        bus.get("grid")


def report_device(bus):
    try:
        grid = bus.get("grid")
        yield str(grid.device), grid.tolist()
    except tensorbus.Unavailable as error:
        yield str(error)


@needs_two_gpus
@pytest.mark.parametrize("sort", [*SORTS, "private"])
def test_a_gpu_has_the_receivers_index_and_one_that_it_cannot_see_is_named(bus, sort):
    first, second = uuid_of(0), uuid_of(1)
    bus.put("grid", make(bus, sort, GRID, "cuda:1"))
    assert next(Worker(report_device, CUDA_VISIBLE_DEVICES=f"{second},{first}")) == ("cuda:0", GRID.tolist())
    assert second in next(Worker(report_device, CUDA_VISIBLE_DEVICES=first))


@needs_two_gpus
def test_plain_cuda_means_torchs_current_device(bus):
    with torch.cuda.device(1):
        assert bus.empty(1, device="cuda").device == "cuda:1"


def test_tensors_with_no_bytes_keep_their_device_and_identity(bus):
    owned = bus.empty((0, 3), device="cuda:0").torch()
    bus.put("nothing", [owned, torch.empty(2, 0, device="cuda")])
    same, copied = bus.get("nothing")
    assert same.untyped_storage() is owned.untyped_storage()
    assert (copied.shape, copied.device) == ((2, 0), torch.device("cuda:0"))


def test_a_readonly_name_is_a_snapshot(bus):
    grid = make(bus, "owned", GRID)
    bus.put("grid", grid, readonly=True)
    grid.copy_(-GRID)
    assert next(Worker(read_name, "grid")) == bus.get("grid").tolist() == GRID.tolist()
    assert bus.get("grid", framework="tensorbus").storage.readonly


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("share", [tensorbus.torch.share_, torch.Tensor.share_memory_])
def test_sharing_a_readonly_tensor_in_place_moves_it_to_a_writable_copy(bus, share):
    bus.put("grid", GRID.cuda(), readonly=True)
    grid = share(bus.get("grid"))
    grid[0].copy_(-GRID[0])
    bus.put("tuned", grid, copy=False)
    assert next(Worker(read_name, "tuned")) == [(-GRID[0]).tolist(), *GRID[1:].tolist()]
    assert bus.get("grid").tolist() == GRID.tolist()


def materialize_and_write(bus):
    grid = bus.materialize(bus.get("plan"))
    yield str(grid.device), grid.tolist()
    grid.copy_(GRID)
    torch.cuda.synchronize()
    yield


def test_a_plan_is_materialized_once_on_the_gpu_that_it_stands_for(bus):
    with tensorbus.torch.dry_run():
        plan = torch.empty(4, 6, device="cuda:0")
    bus.put("plan", plan)
    worker = Worker(materialize_and_write)
    assert next(worker) == ("cuda:0", [[0] * 6] * 4)
    next(worker)
    worker.kill()
    assert bus.materialize(plan).tolist() == GRID.tolist()
    with pytest.raises(tensorbus.InvalidArgument, match=f"bound to 96 bytes on {uuid_of(0)}"):
        bus.materialize(plan, "cpu")


@pytest.mark.parametrize("sort", [*SORTS, "private"])
def test_a_bare_storage_is_sent_and_has_a_twin(bus, sort):
    grid = make(bus, sort, GRID)
    bus.put("bare", [grid[1], grid.untyped_storage()])
    row, bare = bus.get("bare")
    assert (row.untyped_storage(), row.tolist(), bare.nbytes()) == (bare, GRID[1].tolist(), 96)
    assert tensorbus.to_meta(row).untyped_storage() is tensorbus.to_meta(bare)
    assert tensorbus.footprint([row, bare]) == {"cuda:0": 96}


class Producer:
    """Any other framework's array."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


def test_dlpack_carries_gpu_memory_both_ways_after_its_queued_writes(bus):
    owned = bus.zeros((4, 6), device="cuda:0")
    assert owned.__dlpack_device__() == (2, 0)
    imported = torch.from_dlpack(owned)
    assert (imported.tolist(), tensorbus.storage_id(imported)) == ([[0] * 6] * 4, owned.storage.id)
    source, private = GRID.cuda(), (-GRID).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        queue_delay(10_000)
        bus.put("grid", Producer(private.copy_(source)))
    assert next(Worker(read_name, "grid")) == GRID.tolist()


def test_the_host_is_never_handed_a_gpus_address(bus):
    owned = bus.empty(4, device="cuda:0")
    bus.put("owned", {"weights": owned})
    with pytest.raises(tensorbus.InvalidArgument, match=r"weights.*cuda:0"):
        bus.get("owned", framework="numpy")
    with pytest.raises(BufferError, match="GPU"):
        memoryview(owned)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(owned)


@pytest.mark.parametrize("sort", SORTS)
def test_a_forked_child_is_told_that_it_cannot_use_a_gpu(bus, sort):
    grid = make(bus, sort, GRID)
    bus.put("grid", grid)

    def try_it():
        with pytest.raises(tensorbus.Unavailable, match="spawn"):
            bus.get("grid")
        bus.put("host", np.arange(3))
        return tensorbus.is_valid(grid)

    assert Child(try_it).result() is False
    assert (bus.get("host").tolist(), grid.tolist()) == ([0, 1, 2], GRID.tolist())


def test_a_forked_childs_attempt_to_lend_ends_no_loan_of_its_parent(bus):
    first, private = make(bus, "borrowed", GRID), GRID.cuda()

    def try_it():
        bus.get("go", timeout=PATIENCE)
        with pytest.raises(tensorbus.Unavailable, match="spawn"):
            tensorbus.torch.share_(private, bus)

    child = Child(try_it)
    second = make(bus, "borrowed", GRID)
    bus.put("go", None)
    child.result()
    # Loans end in order, so by the end of this one any stray word of the child's has been heard.
    before = torch.cuda.memory_allocated()
    del first
    assert eventually(lambda: torch.cuda.memory_allocated() < before)
    _others = [(-GRID).cuda() for _ in range(10)]
    assert second.tolist() == GRID.tolist()


def test_lending_again_after_an_interrupt_never_frees_the_tensors_memory(bus, monkeypatch):
    def interrupt(*_arguments):
        raise KeyboardInterrupt

    grid = GRID.cuda()
    with monkeypatch.context() as patched:
        for step in "_over", "from_bytes":
            patched.setattr(tensorbus.torch._storages, step, interrupt)
        with pytest.raises(KeyboardInterrupt) as kept:
            tensorbus.torch.share_(grid, bus)
    with pytest.raises(tensorbus.Unavailable, match="interrupted"):
        tensorbus.torch.share_(grid, bus)
    del kept
    assert on_bus(tensorbus.torch.share_(grid, bus))
    _others = [(-GRID).cuda() for _ in range(10)]
    assert grid.tolist() == GRID.tolist()


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_memory_that_cannot_be_exported_is_refused_copied_or_left_to_torch(bus, monkeypatch, allocator):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    run_python("""
        import pytest, torch, tensorbus.torch
        from multiprocessing.reduction import ForkingPickler

        private = torch.arange(5).cuda()
        with pytest.raises(tensorbus.Unavailable, match="expandable segments or cudaMallocAsync"):
            tensorbus.torch.share_(private)
        tensorbus.connect().put("copy", private)

        pickled = []
        ForkingPickler.register(torch.Tensor, lambda tensor: pickled.append(tensor) or (int, ()))
        tensorbus.torch.install()
        with pytest.warns(RuntimeWarning, match="torch's own sharing"):
            ForkingPickler.dumps(private)
        assert pickled[0] is private and tensorbus.storage_id(private) is None
    """)
    assert bus.get("copy").tolist() == [0, 1, 2, 3, 4]


def test_a_process_exits_cleanly_with_tensors_held_lent_and_just_dropped(bus):
    bus.put("theirs", [make(bus, sort, GRID) for sort in SORTS])
    run_python("""
        import torch, tensorbus.torch
        bus = tensorbus.connect()
        held = bus.get("theirs"), bus.empty(5, device="cuda:0").torch()
        bus.put("lent", tensorbus.torch.share_([torch.ones(5).cuda() for _ in range(100)]))
        dropped = tensorbus.torch.share_([torch.ones(5).cuda() for _ in range(1000)])
        del dropped
    """)
