"""Runs static x86-64 programs under Linux on Bochs's model of a Sapphire Rapids CPU."""

from .boot import Program, Result, run
from .install import Unavailable, install

__all__ = ["Program", "Result", "Unavailable", "install", "run"]
