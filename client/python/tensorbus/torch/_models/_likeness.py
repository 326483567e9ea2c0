"""Checks that what the workers make of a skeleton is the module that was built."""

from collections.abc import Iterator

from torch.nn import Module, Sequential

from tensorbus._errors import InvalidArgument
from tensorbus.torch._models._attributes import PlainData
from tensorbus.torch._models._slots import Slots, listed


def _class_of(part: Module | None) -> str:
    """By name, since a parametrized or traced module has a class of its own. A lazy one has yet to change."""
    if part is None:
        return "absent"
    cls = getattr(type(part), "cls_to_become", None) or type(part)
    return f"a {cls.__module__}.{cls.__qualname__}"


def _refuse(name: str, differences: Iterator[str]) -> None:
    if found := list(differences):
        raise InvalidArgument(
            f"skeleton() does not give the model that build() does, so nothing was put under {name!r}: "
            + listed(found, "; ")
        )


def check_classes(name: str, built: Module, skeleton: Module) -> None:
    def differences() -> Iterator[str]:
        ours, theirs = Slots(built).modules, Slots(skeleton).modules
        # What lies under a part of another class differs too, and adds nothing.
        named: list[str] = []
        for path in ours | theirs:
            first, second = ours.get(path), theirs.get(path)
            what = repr(path) if path else "the module"
            if _class_of(first) != _class_of(second):
                if any(not parent or path.startswith(f"{parent}.") for parent in named):
                    continue
                named.append(path)
                yield f"{what} is {_class_of(first)} from build() and {_class_of(second)} from skeleton()"
            elif isinstance(first, Sequential) and second is not None:
                keys = [[key for key, _ in part.named_children()] for part in (first, second)]
                if keys[0] != keys[1] and sorted(keys[0]) == sorted(keys[1]):
                    yield f"{what} has its layers in another order"

    _refuse(name, differences())


def check_plain_data(name: str, built: Module, attached: Module) -> None:
    data, parts = PlainData(), Slots(attached).modules
    pairs = ((path, part, parts[path]) for path, part in Slots(built).modules.items() if path in parts)
    _refuse(name, (difference for pair in pairs for difference in data.differences(*pair)))
