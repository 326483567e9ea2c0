"""Fails if a folder uses one above it, or if Python's modules import each other in a circle.

docs/internals/architecture.md has the layers.
"""

import ast
import graphlib
import re
import sys
from pathlib import Path

NATIVE, PACKAGE = "client/python/native", "client/python/tensorbus"
PUBLIC = ["client/include", "proto/include", "base/include"]
BELOW_ALL = ["proto", "proto/include", "base", "base/include"]
NOT_FOR_THE_CORE = re.compile(r"\.pb\.h|protobuf|asio|socket")


def inside(root, folders):
    return [f"{root}/{folder}".rstrip("/.") for folder in folders.split()]


# In each list, a folder may use itself and those after it.
CPP_LAYERS = [
    [
        *inside("client/src", "api session lanes routes memory link codec value cuda meta files"),
        "client/include",
        *BELOW_ALL,
    ],
    ["client/cli", "client/include", *BELOW_ALL],
    [*inside(NATIVE, ". records torch codec value support"), *PUBLIC],
    [*inside("daemon", ". server journal store core"), *BELOW_ALL],
]
# The package's `__init__` is at the top, and its other modules are one layer but for the last two.
PYTHON_LAYERS = [
    "__init__",
    "torch/__init__",
    "distributed",
    "torch/_adapter",
    "torch/_install",
    "torch/_models",
    "torch",
    "_dataset",
    "_install",
    ".",
    "_codec",
    "_errors",
    "_native",
]


def cpp_faults(root):
    for folder in dict.fromkeys(folder for layers in CPP_LAYERS for folder in layers):
        layers = next(layers for layers in CPP_LAYERS if folder in layers)
        allowed = layers[layers.index(folder) :]
        for file in sorted((root / folder).glob("tensorbus/*.h" if folder in PUBLIC else "*.[ch]*")):
            for quoted, public in re.findall(
                r'^#include (?:"(.*)"|<(tensorbus/.*)>)', file.read_text(), re.MULTILINE
            ):
                used = (
                    str(Path(quoted).parent)
                    if quoted
                    else next(p for p in PUBLIC if (root / p / public).exists())
                )
                if used not in allowed:
                    yield f"{file.relative_to(root)} uses {used}, which is not below it"
    known = {folder for layers in CPP_LAYERS for folder in layers}
    for top in "base", "proto", "client", "daemon":
        for folder in {file.parent.relative_to(root) for file in (root / top).rglob("*.cpp")}:
            if str(folder) not in known:
                yield f"{folder} is in no list of layers"


def headers_of(root, file, seen):
    """Those of the project are followed."""
    for quoted, other in re.findall(r'^#include (?:"(.*)"|<(.*)>)', file.read_text(), re.MULTILINE):
        if (header := quoted or other) not in seen:
            seen.add(header)
            yield header
            if (root / header).is_file():
                yield from headers_of(root, root / header, seen)


def core_faults(root):
    for file in sorted((root / "daemon/core").iterdir()):
        if header := next(filter(NOT_FOR_THE_CORE.search, headers_of(root, file, set())), None):
            yield f"{file.relative_to(root)} comes to include {header}, which is not for the core"


def imports_of(file, modules):
    """Those inside functions, and those only for the type checker, count too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for steps in (name.split(".")[1:] for name in names if name.partition(".")[0] == "tensorbus"):
            candidates = steps, [*steps, "__init__"], steps[:-1], [*steps[:-1], "__init__"]
            yield next(path for path in map("/".join, candidates) if path in modules)


def layer_of(module):
    return PYTHON_LAYERS.index(module if module in PYTHON_LAYERS else str(Path(module).parent))


def python_faults(root):
    package = root / PACKAGE
    files = {
        str(file.relative_to(package).with_suffix("")): file
        for file in package.rglob("*.py*")
        if file.suffix != ".pyc"
    }
    graph = {module: set(imports_of(file, files)) for module, file in files.items()}
    for module, used in graph.items():
        yield from (
            f"{module} imports {other}, which is above it"
            for other in used
            if layer_of(other) < layer_of(module)
        )
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these import each other: {', '.join(error.args[1])}"


def faults(root):
    return [*cpp_faults(root), *core_faults(root), *python_faults(root)]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[2])) or None)
