"""The torch.compile backend. docs/torch-compile.md is its manual.

woqgemm.graph finds the linears and groups them, rewrite replaces each group with a job, and
lowering (with epilogue and source) generates a kernel for each job.
"""

from .compiler import backend, enable
from .reporting import report

__all__ = ["backend", "enable", "report"]
