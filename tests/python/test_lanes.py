"""A value that arrives while the broker is stopped has taken a lane."""

import asyncio

import numpy as np
import pytest
import torch

import tensorbus
from support import PATIENCE, Child, becomes_empty

WARM_UP = 200


@pytest.fixture
def relayed(bus):
    """Two channels, and a process that sends what comes on the first to the second."""
    there, back = bus.channel("there"), bus.channel("back")

    def relay():
        for value in there:
            back.send(value)
            del value

    child = Child(relay)
    for _ in range(WARM_UP):
        there.send(np.zeros(4))
        back.recv(PATIENCE)
    yield there, back
    there.finish()
    child.result()


def test_arrays_and_tensors_pass_while_the_broker_is_stopped(broker, bus, relayed):
    there, back = relayed
    shared = bus.share(torch.arange(12.0).reshape(3, 4))
    with broker.stopped():
        for number in range(50):
            there.send({"array": np.full(8, number)[::-2], "views": (shared, shared.T), "number": number})
            answer = back.recv(PATIENCE)
            assert (answer["number"], answer["array"].tolist()) == (number, [number] * 4)
            assert answer["views"][1].data_ptr() == shared.data_ptr()
            assert torch.equal(answer["views"][1], shared.T)
    del shared, answer
    assert becomes_empty(bus)


@pytest.mark.parametrize("dtype", ["float32", "int64", "longlong", "bool", "float16", "complex64", "uint8"])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 4), (3, 1), (1, 3), (2, 3, 4)])
@pytest.mark.parametrize("order", "CF")
def test_an_array_alone_arrives_as_it_does_inside_a_list(bus, dtype, shape, order):
    array = np.array(np.random.default_rng(0).integers(0, 100, shape), dtype, order=order)
    jobs = bus.channel("jobs")
    jobs.send(array)
    jobs.send([array])
    alone, (inside,) = jobs.recv(), jobs.recv()
    for arrived in (alone, inside):
        assert (arrived.dtype, arrived.shape, arrived.strides) == (array.dtype, shape, array.strides)
        assert np.array_equal(arrived, array)
        assert arrived.flags.writeable
    jobs.send(alone)
    assert tensorbus.storage_id(jobs.recv()) == tensorbus.storage_id(alone) is not None


def test_a_value_that_cannot_be_converted_takes_no_other_with_it(bus):
    jobs = bus.channel("jobs")
    for _ in range(WARM_UP):
        jobs.send(torch.zeros(1))
        jobs.recv()
    for value in (torch.zeros(1), torch.ones(1, dtype=torch.complex64).conj(), torch.ones(1), torch.ones(2)):
        jobs.send(value)
    assert [array.tolist() for array in jobs.recv_many(4, 0, framework="numpy")] == [[0]]
    with pytest.raises(tensorbus.InvalidArgument, match="conjugate"):
        jobs.recv_many(4, 0, framework="numpy")
    assert [len(tensor) for tensor in jobs.recv_many(4, 0)] == [1, 2]


def test_asyncio_sends_and_receives_on_busy_channels(relayed):
    there, back = relayed

    async def send_all():
        for number in range(1000):
            await there.asend(np.array([number]))

    async def receive_all():
        return [(await back.arecv(PATIENCE)).item() for _ in range(1000)]

    async def both():
        return await asyncio.gather(send_all(), receive_all())

    assert asyncio.run(both())[1] == list(range(1000))
