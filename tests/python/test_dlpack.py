import numpy as np
import pytest
import torch

from support import becomes_empty, run_python
from tensorbus import storage_id

numpy_2 = pytest.param(
    np, marks=pytest.mark.skipif(np.__version__ < "2", reason="its imports are readonly, and never copies")
)


@pytest.mark.parametrize("consumer", [numpy_2, torch])
def test_an_export_shares_memory_and_holds_it(bus, consumer):
    tensor = bus.zeros((2, 3), "int32")
    imported = consumer.from_dlpack(tensor)
    imported[1, 2] = 5
    assert tensor.numpy()[1, 2] == 5
    assert storage_id(imported) == tensor.storage.id
    del tensor
    assert imported.tolist() == [[0, 0, 0], [0, 0, 5]]
    del imported
    assert becomes_empty(bus)


def test_an_unused_capsule_leaks_nothing(bus):
    bus.put("name", np.ones(2))
    for version in (None, (1, 0)):
        bus.get("name", framework="tensorbus").__dlpack__(max_version=version)
    bus.delete("name")
    assert becomes_empty(bus)


def test_numpy_is_told_of_a_readonly_tensor(bus):
    bus.put("name", np.ones(2), readonly=True)
    assert not np.from_dlpack(bus.get("name", framework="tensorbus")).flags.writeable


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.tensor([1j]).conj(), "conjugate"),
        (torch.empty(2, device="meta"), "meta"),
        (np.arange(3)[::-1], "negative strides"),
    ],
    ids=["conjugate", "meta", "reversed"],
)
def test_what_would_be_wrong_or_abort_in_a_consumer_is_not_exported(bus, value, cause):
    with pytest.raises(BufferError, match=cause):
        torch.from_dlpack(bus.share(value, framework="tensorbus"))


@pytest.mark.parametrize("consumer", [numpy_2, torch])
@pytest.mark.parametrize("readonly", [False, True])
def test_an_export_with_a_copy_is_private_and_writable(bus, consumer, readonly):
    bus.put("name", np.arange(6).reshape(2, 3)[::-1], readonly=readonly)
    tensor = bus.get("name", framework="tensorbus")
    # torch 2.8 cannot ask for a copy itself.
    asks = consumer is np or torch.__version__ >= (2, 9)
    copied = (
        consumer.from_dlpack(tensor, copy=True) if asks else torch.from_dlpack(tensor.__dlpack__(copy=True))
    )
    copied[0, 0] = 9
    assert (copied.tolist(), tensor.numpy()[0, 0], storage_id(copied)) == ([[9, 4, 5], [0, 1, 2]], 3, None)


def test_jax_arrays_go_in_and_out():
    # JAX starts threads that the other tests' forks must not meet.
    output = run_python("""
        import os
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax.numpy as jnp, numpy, tensorbus
        bus = tensorbus.connect()
        for dtype in (jnp.float32, jnp.bfloat16, jnp.bool):
            sent = jnp.arange(6).reshape(2, 3).astype(dtype)
            bus.put("name", sent, readonly=dtype is jnp.bool)
            tensor = bus.get("name")
            back = jnp.from_dlpack(tensor, copy=False)
            print(back.dtype, (back == sent).all(), tensorbus.storage_id(back) == tensor.storage.id)
            for convert in jnp.asarray, jnp.array:
                assert convert(tensor).dtype == dtype and (convert(tensor) == sent).all()
        assert jnp.asarray(bus.share(numpy.array([2**40]), framework="tensorbus"), jnp.float32)[0] == 2.0**40
    """)
    assert output.split("\n") == ["float32 True True", "bfloat16 True True", "bool True True", ""]
