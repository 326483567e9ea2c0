"""Random chains of views keep their values, layouts and aliasing in another process."""

import math
import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from support import PATIENCE, Child
from tensorbus import storage_id

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def numpy_step(draw, array):
    match draw(st.sampled_from(["index", "transpose", "broadcast", "real"])):
        case "index":
            index = draw(hnp.basic_indices(array.shape, allow_newaxis=True, allow_ellipsis=False))
            return array[(*index, ...) if isinstance(index, tuple) else (index, ...)]
        case "transpose":
            return array.transpose(draw(st.permutations(range(array.ndim))))
        case "broadcast":
            return np.broadcast_to(array, (2, *array.shape))
    return array.real


def torch_step(draw, tensor):
    if tensor.dim() == 0:
        return tensor.unsqueeze(0)
    dim = draw(st.integers(0, tensor.dim() - 1))
    start = draw(st.integers(0, tensor.shape[dim]))
    match draw(st.sampled_from(["slice", "select", "permute", "expand", "unfold", "conj", "imag"])):
        case "slice":
            return tensor[(slice(None),) * dim + (slice(start, None, draw(st.integers(1, 3))),)]
        case "select" if start < tensor.shape[dim]:
            return tensor.select(dim, start)
        case "permute":
            return tensor.permute(draw(st.permutations(range(tensor.dim()))))
        case "expand":
            return tensor.expand(2, *tensor.shape)
        case "unfold" if start > 0:
            return tensor.unfold(dim, start, 1)
        case "imag" if tensor.is_complex():
            return tensor.imag
    return tensor.conj()


@st.composite
def views(draw, from_numpy, step):
    """Views of up to three bases."""
    made = []
    for shape in draw(st.lists(hnp.array_shapes(min_dims=0, max_side=4), min_size=1, max_size=3)):
        numbers = np.arange(1, math.prod(shape) + 1) * (1 + 2j)
        dtype = draw(st.sampled_from([np.uint8, np.int16, np.float64, np.complex64]))
        base = from_numpy((numbers if dtype is np.complex64 else numbers.real).astype(dtype).reshape(shape))
        for _ in range(draw(st.integers(1, 3))):
            view = base
            for _ in range(draw(st.integers(0, 4))):
                view = step(draw, view)
            made.append(view)
    return made


def addresses(view):
    """That of each element."""
    if isinstance(view, torch.Tensor):
        first, strides = view.data_ptr(), [stride * view.element_size() for stride in view.stride()]
    else:
        first, strides = view.ctypes.data, view.strides
    return [first + int(np.dot(index, strides)) for index in np.ndindex(*view.shape)]


def describe(views):
    """Elements are numbered by their addresses, so that equal numbers mean aliasing."""
    numbers = {}
    return [
        (
            str(view.dtype),
            tuple(view.shape),
            (view.stride(), view.is_conj(), view.is_neg())
            if isinstance(view, torch.Tensor)
            else view.strides,
            view.tolist(),
            [numbers.setdefault(address, len(numbers)) for address in addresses(view)],
        )
        for view in views
    ]


@pytest.fixture
def describe_elsewhere(bus):
    questions, (answers, theirs) = bus.channel("questions"), multiprocessing.Pipe()
    Child(lambda: [theirs.send(describe(views)) for views in questions])

    def ask(views):
        questions.send(views)
        assert answers.poll(PATIENCE)
        return answers.recv()

    return ask


@pytest.fixture
def describe_through_a_pipe(installed):
    ours, theirs = multiprocessing.Pipe()
    Child(lambda: [theirs.send(describe(views)) for views in iter(theirs.recv, None)])

    def ask(views):
        ours.send(views)
        assert ours.poll(PATIENCE)
        return ours.recv()

    return ask


@seeded
@given(views(np.array, numpy_step) | views(torch.tensor, torch_step))
def test_private_views(describe_elsewhere, views):
    assert describe_elsewhere(views) == describe(views)


@seeded
@given(data=st.data())
def test_views_of_bus_memory(bus, describe_elsewhere, data):
    strategies = [
        views(lambda array, framework=framework: bus.share(array, framework=framework), step)
        for framework, step in (("numpy", numpy_step), ("torch", torch_step))
    ]
    sent = data.draw(st.one_of(strategies))
    assert describe_elsewhere(sent) == describe(sent)
    assert [storage_id(view) for view in bus.share(sent, copy=False)] == [storage_id(view) for view in sent]


@seeded
@given(views(torch.tensor, torch_step))
def test_views_under_install(describe_through_a_pipe, views):
    before = describe(views)
    assert describe_through_a_pipe(views) == before == describe(views)
