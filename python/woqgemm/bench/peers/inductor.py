"""Inductor's C++ GEMM template, as freezing and max-autotune make it from ATen's operators.

The harness calls the generated module itself: that spares the peer Dynamo's guards, and lets it
rotate the constants that freezing would pin.
"""

import json
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor import config, cpu_vec_isa
from torch._inductor.codecache import PyCodeCache, write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.nn.functional import pad

from woqgemm.bench.contender import Call, Rotation, fit
from woqgemm.bench.peers import Makers, aten
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import Layer
from woqgemm.measuring.limits import copy_count
from woqgemm.measuring.timing import Unavailable

# Inductor has other kernels for a fixed M below this. From here on, one with dynamic M serves.
_DYNAMIC_FROM = 16
_OPTIONS = {
    "freezing": True,
    "max_autotune": True,
    "max_autotune_gemm_backends": "CPP",  # ATen's kernel is a peer of its own
    "fx_graph_cache": False,
    "compile_threads": 1,  # no worker processes beside the timings
}

# How a constant follows from the operands: "scales"; "codes"; "number" and its value; or "panels"
# of codes, with their columns and how many k of a column lie together.
Recipe = tuple[Any, ...]


class _Linear(torch.nn.Module):
    def __init__(self, operands: aten.Operands) -> None:
        super().__init__()
        self.op = operands.op
        self.codes = torch.nn.Buffer(operands.codes)
        self.scales = torch.nn.Buffer(operands.scales)

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.codes, self.scales)


def _constants(module: Any) -> dict[str, Tensor]:
    used = {name: getattr(module, name, None) for name in module.call.__code__.co_names}
    return {name: value for name, value in used.items() if isinstance(value, Tensor)}


class Inductor:
    def __init__(self, layer: Layer, cold_bytes: int) -> None:
        self._operands = o = aten.operands(layer)
        self._isa = str(cpu_vec_isa.pick_vec_isa())
        if layer.integer_bits == 4 and "avx512" not in self._isa:
            raise Unavailable("its int4 template needs AVX-512")
        self._copies = copy_count(o.codes.nbytes + o.scales.nbytes, cold_bytes)
        self._modules: dict[str, tuple[Any, dict[str, list[Tensor]]]] = {}
        self._made: dict[Recipe, list[Tensor]] = {}

    def _make(self, recipe: Recipe) -> Tensor:
        kind, *sizes = recipe
        if kind == "number":
            return torch.tensor(*sizes)
        if kind != "panels":
            return self._operands.codes if kind == "codes" else self._operands.scales
        columns, together = sizes
        codes = pad(self._operands.codes, (0, 0, 0, -len(self._operands.codes) % columns))
        panels = codes.view(len(codes) // columns, columns, -1, together).transpose(1, 2)
        return panels.reshape(len(panels), -1, columns).contiguous()

    def _recipe_of(self, constant: Tensor) -> Recipe | None:
        recipes: list[Recipe] = [("scales",), ("codes",)]
        if constant.dtype == torch.int64 and constant.dim() == 0:
            recipes = [("number", int(constant))]
        if constant.dtype == torch.int8 and constant.dim() == 3:
            recipes = [("panels", constant.shape[2], together) for together in (1, 2, 4)]
        return next((r for r in recipes if torch.equal(self._make(r), constant)), None)

    def _clones(self, constant: Tensor) -> list[Tensor]:
        return [constant.clone() for _ in range(self._copies)]

    def _compile(self, x: Tensor) -> Any:
        torch.compiler.reset()
        x = x.clone()
        if len(x) >= _DYNAMIC_FROM:
            torch._dynamo.mark_dynamic(x, 0)
        templates = counters["inductor"]["cpp_templated_kernel_counter"]
        try:
            with config.patch(_OPTIONS):
                torch.compile(_Linear(self._operands))(x)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise Unavailable(f"it did not compile: {str(error).splitlines()[0]}") from None
        if counters["inductor"]["cpp_templated_kernel_counter"] == templates:
            raise Unavailable("it did not use its template")
        return PyCodeCache.modules[-1]

    def _load(self, x: Tensor, path: Path) -> tuple[Any, dict[str, list[Tensor]]]:
        """Tracing takes seconds, so the source is kept wherever its constants can be made again."""
        if not path.exists():
            module = self._compile(x)
            constants = _constants(module)
            recipes = {name: self._recipe_of(constant) for name, constant in constants.items()}
            if None in recipes.values():
                return module, {name: self._clones(c) for name, c in constants.items()}
            source = Path(module.__file__).read_text()
            write_atomic(str(path), json.dumps([source, recipes]), make_dirs=True)
            for name in constants:
                setattr(module, name, None)  # Inductor never frees a module
        source, saved = json.loads(path.read_text())
        copies = {}
        for name, recipe in zip(saved, map(tuple, saved.values()), strict=True):
            if recipe not in self._made:
                self._made[recipe] = self._clones(self._make(recipe))
            copies[name] = self._made[recipe]
        with config.patch(_OPTIONS):
            return PyCodeCache.load(source), copies

    def bind(self, x: Tensor, threads: int) -> Call:
        layer = self._operands.layer
        x = fit(x, layer, torch.bfloat16)
        sizes = [len(x)] if len(x) >= _DYNAMIC_FROM else []
        rows = "dynamic M" if sizes else f"M={len(x)}"
        key = f"{self._operands.name} {layer.n}x{layer.k} {rows} {threads}"
        if key not in self._modules:
            directory = Path(cache_dir(), "woqgemm-bench-2", f"{torch.__version__} {self._isa}")
            self._modules[key] = self._load(x, directory / f"{key}.json")
        module, constants = self._modules[key]

        def with_copy(i: int) -> Callable[[Any, list[Any]], tuple[Tensor]]:
            scope = vars(module) | {name: copies[i] for name, copies in constants.items()}
            return types.FunctionType(module.call.__code__, scope)

        rotation = Rotation(map(with_copy, range(self._copies)))
        return rotation.call(lambda call: call(None, [*sizes, x])[0], f"template, {rows}")


def load(settings: Settings) -> tuple[None, Makers]:
    if not cpu_vec_isa.pick_vec_isa():
        raise Unavailable("its probe for vector instructions fails, so it would emit scalar code")
    return None, {"inductor": Inductor}
