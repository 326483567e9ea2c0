import multiprocessing
import pickle

import numpy as np
import pytest

import tensorbus
from support import MIB, PATIENCE, START_METHODS, Child, becomes_empty, run_python


def double(bus, jobs):
    array = jobs.recv(PATIENCE)
    array *= 2
    bus.put("capacity", jobs.capacity)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_bus_and_a_channel_can_be_passed_to_a_child(bus, method, monkeypatch):
    monkeypatch.setenv("TENSORBUS_SOCKET", f"{bus.socket}.absent")
    jobs, array = bus.channel("jobs", capacity=3), bus.share(np.arange(3))
    child = multiprocessing.get_context(method).Process(target=double, args=(bus, jobs))
    child.start()
    jobs.send(array)
    child.join()
    assert (child.exitcode, array.tolist(), bus.get("capacity")) == (0, [0, 2, 4], 3)


def test_a_pickled_channel_finds_an_end_that_came_while_it_was_on_its_way(bus):
    with bus.channel("jobs") as jobs:
        on_its_way = pickle.dumps(jobs)
        jobs.finish()
        assert list(jobs) == []
    with pytest.raises(tensorbus.Closed, match="finished"):
        pickle.loads(on_its_way).recv(0)


def test_a_tensor_of_no_framework_says_how_to_pass_it(bus):
    with pytest.raises(TypeError, match=r"tensorbus\.Tensor.*ticket"):
        pickle.dumps(bus.zeros(1))


def test_a_parent_never_reuses_what_its_forked_child_holds(bus):
    held = [bus.share(np.ones(MIB))]
    child = Child(lambda: bus.get("scribbled", timeout=PATIENCE) and held[0].min())
    held.clear()
    for _ in range(20):
        bus.zeros(MIB, "float64")
        bus.stats()
    bus.put("scribbled", True)
    assert child.result() == 1


def test_exit_is_clean_with_live_tensors_and_busy_threads(bus):
    source = """
        import threading, torch, tensorbus, tensorbus.torch
        tensorbus.torch.install()
        bus = tensorbus.connect()
        tensor = bus.zeros(3)
        cycle = [tensor, tensor.numpy(), tensor.torch(), tensor.__dlpack__(), memoryview(tensor)]
        cycle += [torch.ones(2).share_memory_(), bus.subscribe("topic", overflow="drop_oldest"), cycle]
        def churn():
            while True:
                bus.share(cycle[1], copy=True)
        for target in (bus.channel("empty").recv, churn, lambda: bus.get_or_create("name", churn)):
            threading.Thread(target=target, daemon=True).start()
        print(bus.stats()["clients"])
    """
    assert run_python(source) == "2\n"
    assert becomes_empty(bus)


@pytest.mark.parametrize("call", ["bus.get('name')", "bus.put('name', arrays)"])
def test_exit_is_clean_while_a_thread_converts_a_large_value(call):
    source = f"""
        import threading, numpy, tensorbus
        bus = tensorbus.connect()
        arrays = [numpy.zeros(4) for _ in range(20000)]
        bus.put("name", arrays)
        started = threading.Event()
        def churn():
            while True:
                {call}
                started.set()
        threading.Thread(target=churn, daemon=True).start()
        started.wait()
    """
    assert {run_python(source) for _ in range(5)} == {""}


@pytest.mark.parametrize(
    "call",
    [
        "bus.get_or_create('name', lambda: 1, tag=str(time.time()))",
        "tensorbus.SharedList('list', range(9), tag=str(time.time()))[numpy.int8(1)]",
        "bus.share(Producer())",
        "bus.zeros(3).numpy()",
    ],
)
def test_exit_is_clean_while_threads_call_back_into_python(call):
    source = f"""
        import threading, time, numpy, tensorbus
        class Producer:
            def __dlpack__(self, **options):
                time.sleep(0)
                return numpy.ones(3).__dlpack__(**options)
        bus, started = tensorbus.connect(), threading.Barrier(4)
        def churn():
            {call}
            started.wait()
            while True:
                {call}
        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        started.wait()
    """
    assert {run_python(source) for _ in range(6)} == {""}


def test_torch_is_imported_only_when_it_is_needed():
    source = """
        import sys, numpy, tensorbus
        bus = tensorbus.connect()
        bus.put("name", {"array": numpy.ones(2)})
        bus.get("name")
        print("torch" in sys.modules)
        sys.modules["torch"] = None
        try:
            bus.get("name", framework="torch")
        except tensorbus.Unavailable as error:
            print(error.value["array"].shape, error)
    """
    assert run_python(source).startswith("False\n(2,) cannot receive value['array']: it needs torch")
