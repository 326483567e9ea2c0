"""Runs a script whose torch operations on a GPU are computed on the host, for a driver with no kernels.

Usage: python host_kernels.py SCRIPT ARGUMENT...
"""

import runpy
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


class HostKernels(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        gpus = [leaf.device for leaf in tree_leaves(arguments) if getattr(leaf, "is_cuda", False)]
        target = keywords.get("device") or next(iter(gpus), torch.device("cpu"))
        only_describes = operation.is_view or operation.name().startswith(("aten::empty", "aten::set_"))
        if only_describes or not (gpus or target.type == "cuda"):
            return operation(*arguments, **keywords)

        copies, originals = {}, {}

        def to_host(leaf):
            if isinstance(leaf, torch.device):
                return torch.device("cpu")
            if not isinstance(leaf, torch.Tensor):
                return leaf
            view = leaf
            if leaf.is_cuda:
                storage = leaf.untyped_storage()
                view = view_like(leaf, copies.setdefault(storage, storage.cpu()))
            originals[id(view)] = leaf, view
            return view

        def to_target(leaf):
            if id(leaf) in originals:
                return originals[id(leaf)][0]
            if not isinstance(leaf, torch.Tensor) or target.type == "cpu":
                return leaf
            return view_like(leaf, leaf.untyped_storage().to(device=target))

        result = operation(*tree_map(to_host, arguments), **tree_map(to_host, keywords))
        written = [
            value
            for declared, value in zip(operation._schema.arguments, arguments, strict=False)
            if declared.alias_info and declared.alias_info.is_write
        ]
        for tensor in tree_leaves(written):
            if tensor.is_cuda:
                tensor.untyped_storage().copy_(copies[tensor.untyped_storage()])
        return tree_map(to_target, result)


def view_like(tensor, storage):
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


if __name__ == "__main__":
    del sys.argv[0]
    with HostKernels():
        runpy.run_path(sys.argv[0], run_name="__main__")
