"""What torch writes to a readonly tensor stays with the call that received it, and is what gets sent on."""

import io
import pickle
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.multiprocessing as mp

import tensorbus.torch
from support import MIB, PATIENCE, Broker, Child, becomes_empty, command_line
from tensorbus import storage_id


@pytest.fixture
def tuned(bus):
    bus.put("model", torch.zeros(3), readonly=True)
    return bus.get("model").add_(1)


def through_a_channel(bus, value, **options):
    jobs = bus.channel("jobs")
    jobs.send(value, **options)
    return jobs.recv(PATIENCE)


def through_a_topic(bus, value, **options):
    news = bus.subscribe("news", overflow="block")
    bus.publish("news", value, **options)
    return news.recv(PATIENCE)


def through_a_queue(_, value):
    queue = mp.SimpleQueue()
    queue.put(value)
    return queue.get()


def under_install(bus, value):
    tensorbus.torch.install(bus)
    try:
        return through_a_queue(bus, value)
    finally:
        tensorbus.torch.uninstall()


def through_a_stream(_, value):
    """Each tensor then has a ticket of its own."""
    file = io.BytesIO()
    stream = io.BufferedWriter(file)
    ForkingPickler(stream).dump(value)
    stream.flush()
    return pickle.loads(file.getvalue())


CALLS = {
    "share": lambda bus, value, **options: bus.share(value, **options),
    "put": lambda bus, value, **options: bus.put("name", value, **options) and bus.get("name"),
    "readonly": lambda bus, value, **options: bus.put("name", value, True, **options) and bus.get("name"),
    "ticket": lambda bus, value, **options: bus.redeem(bus.ticket(value, **options)),
    "channel": through_a_channel,
    "topic": through_a_topic,
}
ROUTES = CALLS | {
    "get_or_create": lambda bus, value: bus.get_or_create("name", lambda: value),
    "queue": through_a_queue,
    "install": under_install,
    "stream": through_a_stream,
}


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("route", CALLS)
def test_each_view_arrives_with_what_it_sees(bus, tuned, route, copy):
    sealed = bus.get("model", framework="numpy")
    whole, tail, array, original = CALLS[route](bus, [tuned, tuned[1:], tuned.numpy(), sealed], copy=copy)
    assert [view.tolist() for view in (whole, tail, array, original)] == [[1] * 3, [1] * 2, [1] * 3, [0] * 3]
    assert storage_id(whole) == storage_id(tail) == storage_id(array) != storage_id(tuned)


@pytest.mark.parametrize("size", [5, MIB + 5])
@pytest.mark.parametrize("route", ROUTES)
def test_a_written_storage_is_copied_and_its_unwritten_neighbour_is_shared(bus, route, size):
    bus.put("model", [torch.zeros(size), torch.zeros(5)], readonly=True)
    written, neighbour = bus.get("model")
    written[-1] = 7
    whole, tail, other = ROUTES[route](bus, [written, written[1:], neighbour])
    assert (whole.sum(), tail[-1]) == (7, 7)
    assert whole.untyped_storage() is tail.untyped_storage()
    assert (storage_id(whole) == storage_id(written), storage_id(other) == storage_id(neighbour)) == (
        False,
        True,
    )
    whole += 1
    assert written.sum() == 7


@pytest.mark.parametrize("route", ROUTES)
def test_unwritten_storages_of_one_id_travel_with_no_copy_and_stay_apart(bus, route):
    bus.put("model", torch.zeros(MIB), readonly=True)
    first, second = bus.get("model"), bus.get("model")
    # A write of the same values copies the pages, and changes nothing.
    first.mul_(1)
    policy, row, reference = ROUTES[route](bus, [first, first[:2], second])
    assert storage_id(policy) == storage_id(reference) == storage_id(first)
    policy += 1
    assert [float(view[0]) for view in (row, reference, first, second)] == [1, 0, 0, 0]


def through_a_file(bus, value, folder):
    bus.put("name", value)
    command_line("save", "name", folder / "name.safetensors")
    command_line("load", "name", folder / "name.safetensors")
    return bus.get("name", framework="torch")


def through_another_broker(bus, value, _):
    other = Broker(f"{bus.socket}.other", "1GiB")
    try:
        return tensorbus.connect(other.socket).share(value)
    finally:
        other.kill()


@pytest.mark.parametrize(
    "carry",
    [
        lambda bus, value, _: bus.share(value, copy=True),
        lambda bus, value, _: bus.share(bus.share(value, framework="tensorbus"), framework="torch"),
        through_another_broker,
        through_a_file,
    ],
    ids=["snapshot", "relay", "another broker", "file"],
)
def test_storages_of_one_id_stay_apart_in_a_copy_too(bus, carry, tmp_path):
    bus.put("model", torch.zeros(3), readonly=True)
    got = carry(bus, {"policy": bus.get("model"), "reference": bus.get("model")}, tmp_path)
    got["policy"] += 1
    assert got["reference"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("route", CALLS)
def test_a_call_that_forbids_a_copy_refuses_a_written_storage(bus, tuned, route):
    with pytest.raises(tensorbus.InvalidArgument, match="has written to a readonly tensor"):
        CALLS[route](bus, tuned, copy=False)
    assert CALLS[route](bus, bus.get("model"), copy=False).tolist() == [0] * 3


def test_a_bare_storage_and_the_parts_of_a_sparse_tensor_arrive_as_written(bus, tuned):
    bus.put("sparse", torch.eye(2).to_sparse(), readonly=True)
    sparse = bus.get("sparse")
    sparse.values().mul_(5)
    storage, sparse = bus.share([tuned.untyped_storage(), sparse])
    assert (torch.empty(0).set_(storage).tolist(), sparse.to_dense().sum()) == ([1] * 3, 10)


def test_every_receiving_call_gives_the_stored_bytes(bus, tuned):
    jobs = bus.channel("jobs")
    jobs.send(bus.get("model"))
    plain = bus.get("model", framework="tensorbus")
    received = [jobs.recv(0), bus.get("model"), bus.get_or_create("model", pytest.fail), plain.torch()]
    received += [torch.from_dlpack(plain), plain.numpy()]
    assert [tensor.tolist() for tensor in received] == [[0] * 3] * 6
    assert tuned.tolist() == [1] * 3


def test_views_that_one_call_brought_alias_in_torch_whenever_they_are_converted(bus):
    base = torch.zeros(4)
    bus.put("model", [base, base[2:]], readonly=True)
    whole, tail = (leaf.torch() for leaf in bus.get("model", framework="tensorbus"))
    whole += 1
    assert tail.tolist() == [1, 1]


def count_mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.usefixtures("no_collector")
def test_mappings_do_not_grow_with_the_storages_and_go_with_their_tensors(bus):
    bus.put("many", [torch.zeros(20_000) for _ in range(1000)], readonly=True)
    bus.put("small", torch.zeros(3), readonly=True)
    before = count_mappings()
    kept = [bus.get("many") for _ in range(3)] + [bus.get("small").add_(n) for n in range(1000)]
    assert [float(tensor[0]) for tensor in kept[3:]] == list(range(1000))
    assert count_mappings() - before < 50
    del kept
    bus.delete("many")
    bus.delete("small")
    assert becomes_empty(bus)


def test_past_the_limit_of_mappings_a_receive_says_so_and_has_the_value(bus):
    bus.put("table", torch.ones(20_000), readonly=True)
    kept = []
    with pytest.raises(tensorbus.OutOfMemory, match="Keep clones") as raised:
        kept.extend(bus.get("table") for _ in range(40_000))
    assert (len(kept) > 32_000, raised.value.value.numpy().sum()) == (True, 20_000)
    kept.clear()
    assert bus.get("table").sum() == 20_000


ON_A_POOR_KERNEL = """
import numpy, tensorbus, ctypes
bus = tensorbus.connect()
bus.put("model", numpy.zeros(1 << 20, "uint8"), readonly=True)
first, second = (numpy.from_dlpack(bus.get("model", framework="tensorbus")) for _ in range(2))
ctypes.memset(second.ctypes.data + 500_000, 7, 1)
sent = bus.share([first, second])
print([int(array.sum()) for array in sent], [tensorbus.storage_id(a) == tensorbus.storage_id(first) for a in
sent])
"""


@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")
@pytest.mark.parametrize(
    "lack",
    [["-e", "inject=mremap:error=EINVAL"], ["-P", "/proc/self/pagemap", "-e", "inject=openat:error=EACCES"]],
    ids=["no second mapping", "no page map"],
)
def test_a_kernel_that_lacks_a_feature_gives_the_same_values(lack, tmp_path):
    command = ["strace", "-o", tmp_path / "trace", *lack, sys.executable, "-c", ON_A_POOR_KERNEL]
    assert (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[0, 7] [True, False]\n"
    )
    assert "INJECTED" in (tmp_path / "trace").read_text()


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("share", [tensorbus.torch.share_, torch.Tensor.share_memory_])
def test_sharing_in_place_keeps_the_writes_and_shares_later_ones(bus, tuned, share):
    assert not tuned.is_shared()
    share(tuned)
    assert tuned.is_shared()
    Child(lambda: tuned.add_(1).tolist()).result()
    assert tuned.tolist() == [2] * 3
    assert bus.get("model").tolist() == [0] * 3


@pytest.mark.usefixtures("installed")
def test_pages_that_a_capsule_still_views_after_a_move_go_to_no_other_receive(bus):
    bus.put("model", torch.zeros(MIB), readonly=True)
    moved = bus.get("model")
    alias = torch.from_dlpack(torch.utils.dlpack.to_dlpack(moved))
    moved.share_memory_()
    fresh = bus.get("model")
    alias.fill_(7)
    assert fresh.sum() == 0
