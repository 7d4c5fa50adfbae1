"""Dependencies run one way, in the order that docs/architecture.md gives."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Each may use those before it.
CPP = ["include", "base", "plan", "host", "weight", "runtime", "program", "torch"]
PYTHON = [
    *("migrations", "codegen", "core", "blocks", "ops", "weights", "linear", "quantization"),
    *("measuring", "tuning", "graph", "inductor", "models", "program", "checkpoints", "hf"),
    *("explaining", "quantizing", "serving", "bench", "cli"),
]


def upward(order, uses):
    assert uses
    return sorted(
        f"{path} uses {used}"
        for path, used in uses
        if order.index(used) > order.index(path.parts[0].removesuffix(".py"))
    )


def test_cpp_includes_only_lower_layers():
    uses = {
        (path.relative_to(ROOT / "csrc"), folder)
        for pattern in ("*.h", "*.cpp")
        for path in (ROOT / "csrc").rglob(pattern)
        for folder in re.findall(r'#include ["<](\w+)/', path.read_text())
        if folder in CPP  # <torch/...> is LibTorch's, which is for that layer alone too
    }
    assert upward(CPP, uses) == []


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level <= 1, f"{path} must name the layer that it imports"
            prefix = "." * node.level + (node.module or "")
            yield from (f"{prefix}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_python_imports_only_lower_layers():
    package = ROOT / "python/woqgemm"
    uses = {
        (path.relative_to(package), name.split(".")[1])
        for path in package.rglob("*.py")
        if not (path.parent == package and path.name.startswith("__"))
        for name in imported_names(path)
        if name.startswith("woqgemm.")
    }
    assert upward(PYTHON, uses) == []
