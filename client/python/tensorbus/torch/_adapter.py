"""The `TorchAdapter` of the package."""

from tensorbus.torch._plans import check_is_not_split
from tensorbus.torch._private import failed_batch, leads_to_a_loader
from tensorbus.torch._twins import is_meta, standing_for, twin_in_bus, twin_of, uses_of
from tensorbus.torch._values import (
    assemble,
    from_fields,
    from_leaf,
    from_name,
    storage_node,
    storage_of,
    to_fields,
    to_node,
)

__all__ = [
    "assemble",
    "check_is_not_split",
    "failed_batch",
    "from_fields",
    "from_leaf",
    "from_name",
    "is_meta",
    "leads_to_a_loader",
    "standing_for",
    "storage_node",
    "storage_of",
    "to_fields",
    "to_node",
    "twin_in_bus",
    "twin_of",
    "uses_of",
]
