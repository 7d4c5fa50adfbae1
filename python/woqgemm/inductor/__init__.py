"""The torch.compile backend. docs/torch-compile.md is its manual.

match (with dequantization) finds the linears, rewrite groups them into jobs, and lowering (with
epilogue and source) generates a kernel for each job.
"""

from .compiler import backend, enable
from .reporting import report

__all__ = ["backend", "enable", "report"]
