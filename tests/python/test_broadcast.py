import datetime
import runpy
import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensorbus
import tensorbus.torch
from hosts import (
    DIED,
    can_make_networks,
    end_this_host,
    on_hosts,
    received_bytes,
    sent_bytes,
    slow_down_this_host,
)
from models import Knotty, assert_same_module, knotty_skeleton
from support import EXAMPLES, MIB, PATIENCE, becomes_empty, eventually
from tensorbus.distributed import broadcast
from tensorbus.distributed._ranks import Ranks

pytestmark = pytest.mark.skipif(not can_make_networks(), reason="this user cannot make network namespaces")


def join(seconds=PATIENCE):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=seconds))
    return tensorbus.connect()


def noise(mebibytes, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 1 << 62, mebibytes * MIB // 8))


def error_of(call):
    """pytest.raises would keep the call's frames, and their storages."""
    try:
        call()
    except (tensorbus.Error, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def state():
    grid = noise(40).view(-1, 1024)
    plan = torch.empty(6, 4, device="meta")
    return {
        "views": {"grid": grid, "again": grid, "transposed": grid.t(), "corner": grid[3:9, 5::2]},
        "parameter": torch.nn.Parameter(torch.arange(3.0)),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "array": np.arange(6, dtype=np.int16)[::-1],
        "sparse": torch.eye(3).to_sparse(),
        "plans": (plan, plan[2:]),
        "nothing": torch.empty(0, 3),
        7: [None, True, -1, 0.5, "模型", b"\0"],
    }


def test_a_group_with_no_backend_for_the_host_gets_gloo_and_leaves_later_groups_alone():
    def program(rank):
        bus = join()
        for_gpus = dist.new_group([1, 2], datetime.timedelta(seconds=PATIENCE), "cuda:gloo")
        if rank == 2:
            bus.put("noise", noise(20))
        versions = [broadcast("noise", 2, for_gpus) for _ in range(2)] if rank > 0 else []
        dist.barrier(dist.new_group([0, 1, 2]))
        return len(set(versions)), rank > 0 and torch.equal(bus.get("noise"), noise(20))

    assert on_hosts(program, ranks_each=1) == [(0, False), (2, True), (1, True)]


@pytest.mark.parametrize("readonly", [False, True])
def test_each_storage_reaches_each_host_once_with_its_aliasing(readonly):
    def program(rank):
        bus = join()
        if rank == 3:
            bus.put("state", state(), readonly, tag="v7")
        before = received_bytes()
        version = broadcast("state", 3)
        traffic = received_bytes() - before

        assert version == bus.get_versioned("state")[0]
        value, expected = bus.get_or_create("state", pytest.fail, "v7"), state()
        for key, view in value["views"].items():
            original = expected["views"][key]
            assert torch.equal(view, original)
            assert (view.stride(), view.storage_offset()) == (original.stride(), original.storage_offset())
        assert len({tensorbus.storage_id(view) for view in value["views"].values()}) == 1
        assert value["views"]["again"] is value["views"]["grid"]
        assert type(value["parameter"]) is torch.nn.Parameter
        assert (value["parameter"].tolist(), value["conjugate"].resolve_conj().item()) == ([0, 1, 2], 1 - 2j)
        assert (value["array"].tolist(), value["array"].flags.writeable) == ([5, 4, 3, 2, 1, 0], not readonly)
        assert torch.equal(value["sparse"].to_dense(), torch.eye(3))
        assert value["plans"][0].is_meta
        assert value["plans"][0].untyped_storage() is value["plans"][1].untyped_storage()
        assert (value["nothing"].shape, value[7]) == ((0, 3), expected[7])
        assert 40 * MIB < bus.stats()["live_bytes"] < 41 * MIB
        dist.barrier()
        return round(traffic / (40 * MIB), 1)

    assert on_hosts(program) == [1, 1, 0, 0, 1, 1]


def test_a_module_and_a_list_need_no_build_on_the_other_hosts():
    def program(rank):
        join()
        if rank == 0:
            tensorbus.torch.put_module("model", Knotty().eval(), tag="a")
            tensorbus.SharedList("list", [{"id": 1}, "two"], tag="b")
        for name in "model", "list":
            broadcast(name, 0)
        module = tensorbus.torch.shared_module("model", pytest.fail, skeleton=knotty_skeleton, tag="a")
        assert_same_module(tensorbus.torch.shared_module("model", pytest.fail, tag="a"), module)
        assert_same_module(module, Knotty().eval())
        return list(tensorbus.SharedList("list", tag="b"))

    assert on_hosts(program, ranks_each=1) == [[{"id": 1}, "two"]] * 3


def test_what_the_source_wrote_over_its_view_of_a_readonly_name_stays_its_own():
    def program(rank):
        bus = join()
        if rank == 0:
            bus.put("ones", torch.ones(3), readonly=True)
            scribbled = bus.get("ones").zero_()
            assert scribbled.tolist() == [0, 0, 0]
        broadcast("ones", 0)
        return bus.get("ones", framework="numpy").tolist()

    assert on_hosts(program, ranks_each=1) == [[1, 1, 1]] * 3


def test_only_the_hosts_of_the_group_get_it():
    def program(rank):
        bus = join()
        group, alone = dist.new_group([1, 4, 5]), dist.new_group([4, 5])
        if rank == 4:
            bus.put("name", torch.ones(1))
        if rank in (4, 5):
            assert broadcast("name", 4, alone) == bus.get_versioned("name")[0]
        if rank in (1, 4, 5):
            broadcast("name", 4, group)
        else:
            assert "is not in the group" in error_of(lambda: broadcast("name", 4, group))
        dist.barrier()
        return bus.stats()["names"]

    assert on_hosts(program) == [1, 1, 0, 0, 1, 1]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(("victim", "silently"), [(0, False), (1, False), (2, False), (1, True)])
def test_when_a_host_dies_halfway_the_others_raise_and_keep_what_they_had(victim, silently):
    def die_halfway(call):
        moved = 0

        def counted(ranks, kind, tensor, *rest):
            nonlocal moved
            if moved >= 48 * MIB:
                end_this_host(silently=silently)
            moved += tensor.nbytes * (kind == ("recv" if victim else "send"))
            return call(ranks, kind, tensor, *rest)

        return counted

    def program(rank):
        bus = join()
        group = dist.new_group(timeout=datetime.timedelta(seconds=10)) if silently else None
        bus.put("weights", noise(96) if rank < 2 else "old", readonly=True)
        dist.barrier()
        if rank == 2 * victim:
            Ranks._start = die_halfway(Ranks._start)
        error = error_of(lambda: broadcast("weights", 0, group))
        assert error.startswith("Unavailable: "), error
        assert "has lost rank" in error
        if rank < 2:
            return torch.equal(bus.get("weights"), noise(96))
        return bus.get("weights") == "old" and eventually(lambda: bus.stats()["reserved_bytes"] == 0)

    assert on_hosts(program) == [DIED if rank // 2 == victim else True for rank in range(6)]


def test_a_death_in_the_middle_of_a_chunk_is_noticed_without_the_groups_timeout():
    def die_while_sending():
        assert eventually(lambda: sent_bytes() > 2 * MIB)
        end_this_host(silently=False)

    def program(rank):
        bus = join()
        if rank == 0:
            bus.put("weights", noise(16))
            slow_down_this_host()
            threading.Thread(target=die_while_sending).start()
        error = error_of(lambda: broadcast("weights", 0))
        return "has lost rank 0" in error and "Timed out" not in error

    assert on_hosts(program) == [DIED, DIED, True, True, True, True]


def test_one_ranks_fault_is_raised_in_all_and_the_group_goes_on():
    def program(rank):
        bus = join()
        if rank == 0:
            bus.put("large", noise(32), readonly=True)
            bus.put("small", noise(1))
        errors = [
            error_of(lambda: broadcast("absent", 0)),
            error_of(lambda: broadcast("large", 0)),
            error_of(lambda: broadcast("small" if rank else "large", 0)),
            error_of(lambda: broadcast("small", 6)),
            error_of(lambda: broadcast(None if rank == 3 else "small", 0)),
        ]
        assert rank < 2 or (bus.stats()["names"] == 0 and becomes_empty(bus))
        broadcast("small", 0)
        assert torch.equal(bus.get("small"), noise(1))
        return errors

    for absent, large, discord, source, name in on_hosts(program, ("1GiB", "1GiB", "16MiB")):
        assert absent.startswith("NotFound")
        assert large.startswith("OutOfMemory")
        assert "disagree on the name" in discord
        assert "no rank of the group" in source
        assert "name must be" in name


def test_it_needs_a_process_group():
    with pytest.raises(tensorbus.InvalidArgument, match="init_process_group"):
        broadcast("name", 0)


def test_the_example_copies_a_name_to_every_host():
    def program(rank):
        bus = tensorbus.connect()
        if rank == 0:
            bus.put("weights", {"weight": noise(1)}, readonly=True)
        sys.argv = ["copy_to_hosts.py", "weights"]
        runpy.run_path(EXAMPLES / "copy_to_hosts.py", run_name="__main__")
        return torch.equal(bus.get("weights")["weight"], noise(1))

    assert on_hosts(program) == [True] * 6
