"""Calls csrc/torch/tuner.cpp. A plan is a dict, in the form that the tuning table keeps."""

import ctypes
import functools
import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from woqgemm import ops
from woqgemm.tuning.problem import Problem

Plan = dict[str, Any]


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(ops.LIBRARY_PATH))
    text, address, size = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64
    library.woq_tuner_ask.argtypes = [text]
    library.woq_tuner_run.argtypes = [text, address, size, size, address, address]
    library.woq_tuner_ask.restype = library.woq_tuner_run.restype = text
    return library


def _call(function: Any, question: dict[str, Any], *operands: Any) -> dict[str, Any]:
    reply = function(json.dumps(question).encode(), *operands)
    answer: dict[str, Any] = json.loads(reply.decode(errors="surrogateescape"))
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer


def _ask(topic: str, problem: Problem | None = None, machine: Any = None) -> dict[str, Any]:
    question = {"topic": topic, **(problem.encode() if problem else {})}
    if machine is not None:
        question["machine"] = machine
    return _call(_library().woq_tuner_ask, question)


def host() -> dict[str, Any]:
    """Its `cpu` model, usable `cpus` and `engines`, and the `path` and `version` of its table."""
    return _ask("host")


def candidates(problem: Problem) -> dict[str, Any]:
    """The `plans` to time, the default first, and the `threads` and `group_size` of their key."""
    return _ask("candidates", problem)


def explain(problem: Problem, machine: Any = None) -> str:
    return str(_ask("explain", problem, machine)["text"])


def simulate(problem: Problem, machine: Any = None) -> dict[str, Any]:
    """The `plan`, and a model of its schedule: `remapped`, and with tiles dealt `round_robin`."""
    return _ask("simulate", problem, machine)


def run(
    problem: Problem,
    plan: Plan,
    weights: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    *,
    split_every_tile: bool = False,
) -> None:
    """Multiplies x by each of the packed weights in turn. x and y are dense, as `problem` says."""
    question = {**problem.encode(), "plan": plan, "split_every_tile": split_every_tile}
    addresses = (ctypes.c_void_p * len(weights))(*(weight.data_ptr() for weight in weights))
    operands = (addresses, weights[0].nbytes, len(weights), x.data_ptr(), y.data_ptr())
    _call(_library().woq_tuner_run, question, *operands)
