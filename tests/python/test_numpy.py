import ml_dtypes
import numpy as np
import pytest
import torch

import tensorbus
from support import MIB, Child, becomes_empty
from tensorbus import storage_id

NUMBERS = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]


def test_every_dtype_arrives(from_child):
    dtypes = [*NUMBERS, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    sent = [np.arange(4).astype(dtype) for dtype in dtypes]
    received = from_child(lambda: sent)
    assert [(array.dtype, array.tolist()) for array in received] == [(a.dtype, a.tolist()) for a in sent]


def views():
    base = np.arange(24.0).reshape(2, 3, 4)
    windows = np.lib.stride_tricks.sliding_window_view(base, 2, axis=2)
    return [base, base.T, base[::-1, :, ::-2], base[1, 2, 3, ...], base.view(np.uint8), windows, base[:, 3:]]


def test_views_of_one_base_keep_one_storage(from_child):
    received = from_child(views)
    assert [(a.shape, a.strides, a.tolist()) for a in received] == [
        (a.shape, a.strides, a.tolist()) for a in views()
    ]
    assert len({storage_id(array) for array in received}) == 1
    received[0][1, 2, 3] = -1
    assert received[1][3, 2, 1] == received[2][0, 2, 0] == received[3] == -1


def test_fortran_order_stays(from_child):
    assert from_child(lambda: np.ones((3, 4), order="F")).flags.f_contiguous


def test_unrelated_arrays_get_storages_of_their_own(from_child):
    received = from_child(lambda: [np.ones(2), np.ones(2), np.ones(0), np.ones(0)])
    assert len({storage_id(array) for array in received} - {None}) == 4


def test_only_the_span_that_views_cover_is_copied(bus):
    base = np.arange(MIB)
    bus.put("name", [base[100:110], base[105:120]])
    assert bus.stats()["live_bytes"] == 20 * base.itemsize


def test_an_array_and_a_tensor_over_the_same_private_memory_still_alias(from_child):
    def make():
        array = np.arange(8.0)
        return array, torch.from_numpy(array[2:])

    array, tensor = from_child(make)
    array[2] = -1
    assert tensor[0] == -1


def test_a_view_of_a_received_array_is_sent_on_without_a_copy(bus, from_child):
    array = from_child(lambda: np.zeros((4, 4)))
    bus.put("column", array[::-1, 1], copy=False)
    Child(lambda: bus.get("column").__setitem__(0, 7)).result()
    assert array[3].tolist() == [0, 7, 0, 0]


def test_a_field_of_a_packed_record_is_refused(bus):
    records = np.zeros(3, [("flag", "u1"), ("weight", "f4")])
    with pytest.raises(tensorbus.InvalidArgument, match="not whole float32 elements"):
        bus.put("name", records["weight"])


@pytest.mark.usefixtures("no_collector")
def test_memory_comes_back_with_the_last_view(bus, from_child):
    view = from_child(views)[2][0]
    assert bus.stats()["storages"] == 1
    del view
    assert becomes_empty(bus)


def test_a_bus_tensor_is_a_buffer(bus):
    tensor = bus.zeros((2, 3), np.int16)
    memoryview(tensor)[1, 2] = 5
    assert np.asarray(tensor).tolist() == [[0, 0, 0], [0, 0, 5]]
    assert storage_id(np.frombuffer(tensor, np.uint8)) == tensor.storage.id


@pytest.mark.parametrize(
    ("make", "framework", "cause"),
    [
        (lambda: np.arange(3)[::-1], "torch", "negative strides"),
        (lambda: np.arange(1)[::-1], "torch", "negative strides"),
        (lambda: np.ones(2, np.longdouble), "torch", "longdouble"),
        (lambda: torch.empty(2, device="meta"), "numpy", "meta"),
        (lambda: torch.tensor([1j]).conj(), "numpy", "conjugate"),
        (lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2), "numpy", "float4"),
        (lambda: torch.eye(2).to_sparse(), "numpy", "sparse"),
    ],
)
def test_what_a_framework_cannot_represent_is_named_and_not_lost(from_child, make, framework, cause):
    with pytest.raises(tensorbus.InvalidArgument, match=rf"value\['bad'\].*{cause}") as caught:
        from_child(lambda: {"good": np.arange(2), "bad": make()}, framework=framework)
    assert caught.value.value["good"].numpy().tolist() == [0, 1]


def test_one_bad_value_does_not_lose_the_rest_of_a_batch(bus):
    jobs = bus.channel("jobs")
    for step in (1, -1, 2):
        jobs.send(np.arange(4)[::step])
    assert [tensor.tolist() for tensor in jobs.recv_many(9, framework="torch")] == [[0, 1, 2, 3]]
    with pytest.raises(tensorbus.InvalidArgument):
        jobs.recv_many(9, framework="torch")
    assert [tensor.tolist() for tensor in jobs.recv_many(9, framework="torch")] == [[0, 2]]


def test_getting_a_large_tensor_again_and_again_gives_one_address(bus):
    Child(lambda: bus.put("large", bus.empty(512 * MIB, "uint8"))).result()
    before = bus.stats()["reserved_bytes"]
    tensors = [bus.get("large", framework="torch") for _ in range(10)]
    arrays = [bus.get("large", framework="numpy") for _ in range(10)]
    assert len({tensor.data_ptr() for tensor in tensors} | {array.ctypes.data for array in arrays}) == 1
    assert bus.stats()["reserved_bytes"] <= before


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_write_to_a_shared_tensor_is_seen_by_all(bus, framework):
    array = bus.zeros(2).numpy()
    bus.put("name", array)
    Child(lambda: bus.get("name", framework=framework).__setitem__(1, 5)).result()
    assert array.tolist() == [0, 5]


@pytest.mark.parametrize("size", [3, MIB + 3])
def test_a_write_to_a_readonly_name_is_refused_by_numpy_and_stays_private_in_torch(bus, size):
    bus.put("name", [np.ones(size), np.ones(size)], readonly=True)
    array, _ = bus.get("name")
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 2
    tensor, neighbour = bus.get("name", framework="torch")
    tensor += 1
    neighbour += 2
    assert tensor.eq(2).all()
    bus.put("sent on", tensor)
    assert Child(lambda: bus.get("sent on", framework="numpy").max()).result() == 2
    assert Child(lambda: float(bus.get("name")[0].max())).result() == array.max() == 1
    del tensor
    assert bus.get("name", framework="torch")[0].eq(1).all()
    assert neighbour.eq(3).all()
