"""Each kind of torch tensor, and a description that two equal ones have in common."""

import pytest
import torch
from torch.nn import Parameter

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({value for value in vars(torch).values() if type(value) is torch.dtype} - QUANTIZED, key=str)


def _sparse(dense):
    return {
        "coo": dense.to_sparse(),
        "hybrid coo": dense.to_sparse(1),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 2)),
        "bsc": dense.to_sparse_bsc((2, 2)),
    }


needs_fake_gpus = pytest.mark.skipif(
    torch.__version__ < (2, 9), reason="this torch asks the driver about a fake tensor's GPU"
)


def make_samples():
    matrix = torch.arange(24.0).reshape(4, 6)
    waves = torch.tensor([1 + 2j, 3 - 4j])
    rows = [matrix[:1], matrix[1:]]
    starts, lengths = torch.tensor([0, 1, 2, 3]), torch.tensor([1, 2, 3, 2])
    samples = {
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "empty view": matrix[:, 6:],
        "transposed": matrix.T,
        "expanded": matrix[0].expand(3, 6),
        "channels last": matrix.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "conjugate": waves.conj(),
        "negative": waves.conj().imag,
        "requires grad": torch.ones(2, requires_grad=True),
        "parameter": Parameter(torch.ones(2)),
        "integer parameter": Parameter(torch.arange(2), requires_grad=False),
        "meta": torch.empty(4, 6, device="meta").T,
        "meta parameter": Parameter(torch.empty(0, device="meta")),
        "uncoalesced": torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True),
        "sparse parameter": Parameter(matrix.to_sparse()),
        "nested": torch.nested.nested_tensor(rows),
        "nested transposed": torch.nested.nested_tensor(rows).transpose(1, 2),
        "nested requires grad": torch.nested.nested_tensor(rows, requires_grad=True),
        "nested of nothing": torch.nested.nested_tensor([]),
        "nested of empties": torch.nested.nested_tensor([matrix[:0], matrix[:0]]),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "jagged transposed": torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2),
        "jagged with holes": torch.nested.narrow(matrix, 1, starts, lengths, layout=torch.jagged),
        "jagged of empties": torch.nested.nested_tensor([matrix[:0], matrix[:0]], layout=torch.jagged),
    }
    samples |= _sparse(matrix.triu())
    samples |= {f"empty {name}": tensor for name, tensor in _sparse(torch.zeros(4, 6)).items()}
    return samples | {str(dtype): torch.arange(32, dtype=torch.uint8).view(dtype) for dtype in DTYPES}


def _contents(tensor):
    if tensor.is_nested:
        return [_contents(row) for row in tensor.unbind()]
    if tensor.layout is not torch.strided:
        return tensor.to_dense().tolist(), tensor._nnz(), tensor.is_sparse and tensor.is_coalesced()
    layout = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    if tensor.is_meta or tensor.numel() == 0:
        return layout
    return layout, tensor.resolve_conj().resolve_neg().contiguous().flatten().view(torch.uint8).tolist()


def describe(tensor):
    kind = type(tensor).__name__, str(tensor.dtype), str(tensor.layout), str(tensor.device)
    return kind, tensor.requires_grad, tensor.is_leaf, _contents(tensor.detach())


def describe_all(samples):
    return {name: describe(tensor) for name, tensor in samples.items()}
