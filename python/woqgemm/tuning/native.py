"""Calls csrc/torch/tuner.cpp. A plan is a dict, in the form that the tuning table keeps."""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from woqgemm import ops
from woqgemm.tuning.problem import Problem

Plan = dict[str, Any]


def _ask(topic: str, problem: Problem | None = None, **more: Any) -> dict[str, Any]:
    question = {"topic": topic, **(problem.encode() if problem else {})}
    question |= {name: value for name, value in more.items() if value is not None}
    with _disable_current_modes():  # the compiler asks while it traces
        answer: dict[str, Any] = json.loads(ops.typed.ask_planner(json.dumps(question)))
    return answer


def host() -> dict[str, Any]:
    """Its `cpu`, if `measured`, its `cpus` and `engines`, and its table's `path` and `version`."""
    return _ask("host")


def candidates(problem: Problem, *, with_table: bool = False) -> dict[str, Any]:
    """The `plans` to time, the default first, and the `threads` and `group_size` of their key.

    With the table, their `numbers` are those by which a generated kernel asks for one.
    """
    return _ask("candidates", problem, with_table=with_table)


def engines(problem: Problem, machine: Any = None) -> list[str]:
    """Those that the planner picks at some M, each as "<isa> <arithmetic>"."""
    return list(_ask("engines", problem, machine=machine)["engines"])


def explain(problem: Problem, machine: Any = None) -> str:
    return str(_ask("explain", problem, machine=machine)["text"])


def simulate(problem: Problem, machine: Any = None) -> dict[str, Any]:
    """The `plan`, and a model of its schedule: `remapped`, and with tiles dealt `round_robin`."""
    return _ask("simulate", problem, machine=machine)


def run(
    problem: Problem,
    plan: Plan,
    weights: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    *,
    split_every_tile: bool = False,
) -> None:
    """Multiplies x by each weight in turn. `weights` has the operands of one after the other."""
    question = {**problem.encode(), "plan": plan, "split_every_tile": split_every_tile}
    ops.typed.run_plan(json.dumps(question), weights, x, y)
