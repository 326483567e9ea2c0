"""More models than fit, updates that cost what has changed, and models that outlast their broker."""

import os
import resource
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import tensorbus
from models import Knotty, assert_same_module, knotty_skeleton, save_tiny_gpt2
from support import EXAMPLES, MIB, PATIENCE, Broker, Child, eventually, report_of
from tensorbus.torch import attach, put_module, shared_module


def layers(seed=0):
    """A base of 4 MiB, and a head of 32 KiB."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 8, bias=False))


def is_like(module, seed):
    return all(map(torch.equal, module.parameters(), layers(seed).parameters()))


def use(name, seed=0, **options):
    assert is_like(shared_module(name, lambda: layers(seed), tag="1", **options), seed)


@pytest.fixture
def reboot(broker, monkeypatch):
    later = []

    def start_anew():
        later.append(Broker(f"{broker.socket}{len(later)}", "1GiB"))
        monkeypatch.setenv("TENSORBUS_SOCKET", later[-1].socket)

    yield start_anew
    for started in later:
        started.kill()


@pytest.mark.quota("14MiB")
def test_unused_models_and_lists_give_way_and_the_rest_stay(bus):
    tensorbus.SharedList("list", [bytes(MIB)] * 3, tag="1")
    held = shared_module("held", layers, tag="1")
    use("updated")
    put_module("updated", layers(1))
    for name in "abc":
        use(name)
    wanted = {"held": (True, True), "updated": (False, False), "c": (True, False)}
    assert eventually(lambda: {n["name"]: (n["evictable"], n["in_use"]) for n in report_of("ls")} == wanted)
    also_held = shared_module("c", pytest.fail, tag="1")
    with pytest.raises(tensorbus.OutOfMemory):
        use("d")
    assert is_like(held, 0)
    assert is_like(also_held, 0)


@pytest.mark.quota("6MiB")
def test_a_dropped_model_in_a_cycle_gives_way(no_collector):
    module = shared_module("a", layers, tag="1")
    module.cycle = [module]
    del module
    use("b")


@pytest.mark.quota("6MiB")
def test_an_update_of_an_evicted_name_keeps_its_tag_and_its_cache(bus, reboot, tmp_path):
    use("a", cache=tmp_path)
    use("b")
    assert bus.names() == ["b"]
    put_module("a", layers(1))
    assert is_like(shared_module("a", pytest.fail, tag="1"), 1)
    reboot()
    assert is_like(shared_module("a", pytest.fail, tag="1", cache=tmp_path), 1)
    assert not report_of("ls")[0]["evictable"]


@pytest.mark.quota("6MiB")
def test_an_update_takes_the_room_of_an_unused_version():
    use("a")
    put_module("a", layers(1))
    assert is_like(shared_module("a", pytest.fail, tag="1"), 1)


def test_a_new_head_costs_its_own_size_and_a_new_base_keeps_no_old_memory(bus):
    module = shared_module("model", layers, tag="1")
    before = bus.stats()["reserved_bytes"]
    update = layers()
    update[1].weight.data += 1
    put_module("model", update)
    assert bus.stats()["reserved_bytes"] - before == 32 << 10
    attach(module, "model")
    assert torch.equal(module[1].weight, update[1].weight)
    module[0].weight.data += 1
    put_module("model", module)
    del module
    assert eventually(lambda: bus.stats()["reserved_bytes"] == before)


@pytest.mark.parametrize("skeleton", [None, knotty_skeleton])
def test_a_model_and_then_its_update_come_back_after_a_reboot(skeleton, reboot, tmp_path):
    options = {"tag": "1", "skeleton": skeleton, "cache": tmp_path / "new/folder"}
    shared_module("org/model", lambda: Knotty(1), **options)
    for seed in 1, 2:
        reboot()
        assert_same_module(shared_module("org/model", pytest.fail, **options), Knotty(seed))
        put_module("org/model", Knotty(2))
    assert len([*options["cache"].iterdir()]) == 1


def test_an_update_that_knew_of_no_cache_is_saved_by_the_next_caller_that_does(reboot, tmp_path):
    use("model", cache=tmp_path)
    reboot()
    put_module("model", layers(1), tag="1")
    for _ in range(2):
        assert is_like(shared_module("model", pytest.fail, tag="1", cache=tmp_path), 1)
        reboot()


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: flip(data, len(data) - 9),
        lambda data: flip(data, data.index(b"training")),
        lambda data: flip(data, data.index(b"tensorbus.value")),
    ],
)
def test_a_damaged_file_is_built_anew_with_one_warning(damage, reboot, tmp_path):
    use("model", cache=tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        reboot()
        use("model", 1, cache=tmp_path)
        reboot()
        assert is_like(shared_module("model", pytest.fail, tag="1", cache=tmp_path), 1)
    assert [file.name in str(warning.message) for warning in seen] == [True]


def test_a_file_with_another_tag_or_signature_is_built_anew(reboot, monkeypatch, tmp_path):
    shared_module("model", layers, tag="0", cache=tmp_path / "cache")
    with pytest.warns(RuntimeWarning, match="a build with the tag '0', not '1'"):
        use("model", 1, cache=tmp_path / "cache")
    reboot()
    monkeypatch.setenv("TENSORBUS_KEY_FILE", str(tmp_path / "key"))
    with pytest.warns(RuntimeWarning, match="not signed with this user's key"):
        use("model", 2, cache=tmp_path / "cache")


def without_room_on_disk(action, on_signal=signal.SIG_IGN):
    """Shared memory counts against this limit too, and a file has a header more than its segment."""

    def run():
        signal.signal(signal.SIGXFSZ, on_signal)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB + (32 << 10),) * 2)
        action()

    return Child(run)


def test_a_full_disk_or_a_kill_leaves_the_old_file_and_the_old_version(bus, reboot, tmp_path):
    def build_without_saving():
        with pytest.warns(RuntimeWarning, match="shared, but not cached"):
            use("other", cache=tmp_path)

    def update():
        with pytest.raises(tensorbus.Unavailable, match="File too large"):
            put_module("model", layers(1))

    use("model", cache=tmp_path)
    without_room_on_disk(build_without_saving).result()
    without_room_on_disk(update).result()
    killed = without_room_on_disk(update, signal.SIG_DFL).process
    killed.join(PATIENCE)
    assert killed.exitcode == -signal.SIGXFSZ
    assert len([*tmp_path.iterdir()]) == 1
    for _ in range(2):
        assert is_like(shared_module("model", pytest.fail, tag="1", cache=tmp_path), 0)
        reboot()


def test_an_update_is_refused_if_it_cannot_reach_the_cache(tmp_path):
    use("model", cache=tmp_path / "cache")
    (tmp_path / "cache").rename(tmp_path / "moved")
    with pytest.raises(tensorbus.Unavailable, match="pass cache="):
        put_module("model", layers(1))
    put_module("model", layers(1), cache=tmp_path / "moved")
    with pytest.raises(tensorbus.InvalidArgument, match="a reboot would bring back"):
        put_module("model", layers(2), cache=tmp_path / "another")
    with pytest.warns(RuntimeWarning, match=r"is cached in .*moved"):
        use("model", 1, cache=tmp_path / "another")


@pytest.mark.quota("6MiB")
def test_a_caller_with_no_cache_keeps_no_update_from_the_others(reboot, tmp_path):
    use("a", cache=tmp_path)
    use("b")
    use("a")
    put_module("a", layers(1))
    reboot()
    use("a")
    assert is_like(shared_module("a", pytest.fail, tag="1", cache=tmp_path), 1)


def test_a_missing_file_is_saved_by_the_next_caller(reboot, tmp_path):
    use("model", cache=tmp_path)
    next(tmp_path.iterdir()).unlink()
    for _ in range(2):
        assert is_like(shared_module("model", pytest.fail, tag="1", cache=tmp_path), 0)
        reboot()


@pytest.mark.quota("6MiB")
def test_a_file_with_another_tag_takes_no_quota(tmp_path):
    held = shared_module("model", layers, tag="1", cache=tmp_path)
    with pytest.warns(RuntimeWarning, match="is built anew"):
        assert shared_module("model", lambda: nn.Linear(2, 2), tag="2", cache=tmp_path).in_features == 2
    assert is_like(held, 0)


def test_building_over_an_untagged_put_is_not_silent():
    put_module("model", layers(1))
    with pytest.warns(RuntimeWarning, match="was put with no tag"):
        use("model")


def test_processes_that_race_load_the_file_once(reboot, tmp_path):
    use("model", cache=tmp_path)
    reboot()

    def work():
        return tensorbus.storage_id(shared_module("model", pytest.fail, tag="1", cache=tmp_path)[0].weight)

    assert len({child.result() for child in [Child(work) for _ in range(4)]}) == 1
    assert report_of("ls")[0]["version"] == 1


def test_the_library_saves_and_loads_as_the_commands_do(bus, tmp_path):
    version = put_module("model", Knotty(1), tag="1")
    assert bus.save("model", tmp_path / "model.safetensors") == version
    bus.delete("model")
    assert bus.load("model", tmp_path) == bus.get_versioned("model")[0]
    assert_same_module(shared_module("model", pytest.fail, tag="1"), Knotty(1))
    assert not report_of("ls")[0]["evictable"]
    with pytest.raises(tensorbus.Unavailable, match="absent"):
        bus.load("model", tmp_path / "absent")


# A model takes 9.8 MiB. Four never fit, and three do beside the 2 MiB that each process keeps for messages.
@pytest.mark.quota("37MiB")
def test_the_example_serves_six_models_from_a_quota_that_holds_three(tmp_path):
    folders = [save_tiny_gpt2(tmp_path / str(seed), seed, positions=160_000) for seed in range(6)]
    command = [sys.executable, EXAMPLES / "model_cache.py", tmp_path / "cache", *folders]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=4 * PATIENCE).stdout
    answers = [line.partition(" in ")[0] for line in lines.splitlines()]
    assert answers[:6] == answers[:5:-1]
    assert len({answer.rpartition(" ")[2] for answer in answers}) > 3
    assert lines.count("with 3 models") == 10
    assert len(os.listdir(tmp_path / "cache")) == 6
