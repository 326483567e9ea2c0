"""Random chains of the C++ view operations, against torch's meta tensors."""

import collections
import json
import random
import subprocess

import torch


def random_step(draw, tensor):
    """Mostly one that can be done."""
    rank = tensor.dim()

    def dim(more=0):
        return draw.randrange(-rank - more, rank + more + 1)

    def some(count, lowest, highest):
        return [draw.randint(lowest, highest) for _ in range(count)]

    factors, rest = [], tensor.numel()
    for factor in some(draw.randint(0, 3), 1, 4):
        if rest % factor == 0:
            factors.append(factor)
            rest //= factor
    factors.insert(draw.randint(0, len(factors)), draw.choice([rest, rest, -1, rest + 1]))
    expanded = [draw.choice([-1, size, 3]) if size == 1 else size for size in tensor.shape]
    new_rank = draw.randint(0, 3)
    any_rank = [
        ["view", factors],
        ["expand", some(draw.randint(0, 1), 0, 2) + expanded],
        ["unsqueeze", dim(1)],
        ["permute", draw.sample(range(rank), rank)],
        ["contiguous"],
        ["as_strided", some(new_rank, 1, 3), some(new_rank, 0, 4), draw.randint(0, 4)],
        ["set_storage", draw.randint(0, 30), some(new_rank, 0, 6), some(new_rank, 0, 30)],
    ]
    # torch lets a scalar have a dim 0 in some of these, and C++ does not.
    with_dims = [
        ["slice", dim(), *some(2, -7, 7), draw.randint(1, 3)],
        ["select", dim(), draw.randint(-4, 4)],
        ["transpose", dim(), dim()],
        ["squeeze", dim()],
    ]
    return draw.choice(any_rank + with_dims * bool(rank))


def with_torch(tensor, name, *arguments):
    """None if it is refused."""
    try:
        if name == "slice":
            return torch.ops.aten.slice(tensor, *arguments)
        if name == "set_storage":
            return tensor.new_empty(0).set_(tensor.untyped_storage(), *arguments)
        if name == "as_strided":
            # On meta, torch leaves the bounds unchecked.
            torch.empty(tensor.untyped_storage().nbytes() // 2, dtype=torch.int16).as_strided(*arguments)
        return getattr(tensor, name)(*arguments)
    except (RuntimeError, IndexError):
        return None


def essence(shape, strides, offset, nbytes):
    """Without the numbers that lead to no element."""
    if 0 in shape:
        return list(shape), nbytes
    return [(size, stride * (size > 1)) for size, stride in zip(shape, strides, strict=True)], offset, nbytes


def test_chains_of_views_and_set_storage_agree_with_torch():
    draw, done = random.Random(0), collections.Counter()
    with subprocess.Popen("replay_views", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cpp:

        def with_cpp(step):
            print(json.dumps(step), file=cpp.stdin, flush=True)
            return json.loads(cpp.stdout.readline())

        for _ in range(1000):
            chain = [["empty", [draw.randint(1, 6) for _ in range(draw.randint(0, 4))]]]
            with_cpp(chain[0])
            tensor = torch.empty(chain[0][1], dtype=torch.int16, device="meta")
            for _ in range(8):
                chain.append(random_step(draw, tensor))
                found, view = with_cpp(chain[-1]), with_torch(tensor, *chain[-1])
                assert (found is None) == (view is None), chain
                if view is not None:
                    tensor = view
                    expected = (
                        view.shape,
                        view.stride(),
                        view.storage_offset(),
                        view.untyped_storage().nbytes(),
                    )
                    assert essence(*found) == essence(*expected), chain
                    done[chain[-1][0]] += 1
    assert len(done) == 11
    assert min(done.values()) > 100
