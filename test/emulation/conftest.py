"""Emulators as fixtures. One that cannot be had is a loud skip, and under CI=true a failure."""

import os
import platform
import shutil

import bochs
import pytest


def unavailable(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"CI must run the emulators: {reason}", pytrace=False)
    pytest.skip(f"NOT EMULATED: {reason}")


@pytest.fixture(scope="session")
def tool():
    """tool(name) is the path of a program that an x86-64 host needs for a test."""

    def find(name):
        if platform.machine() != "x86_64":
            unavailable("the host is not x86-64")
        return shutil.which(name) or unavailable(f"{name} is not installed")

    return find


@pytest.fixture(scope="session")
def emulate(tool):
    """bochs.run, with the emulator built."""
    tool("c++")
    try:
        bochs.install()
    except bochs.Unavailable as error:
        unavailable(str(error))
    return bochs.run


def pytest_terminal_summary(terminalreporter):
    skips = [str(report.longrepr[2]) for report in terminalreporter.stats.get("skipped", [])]
    reasons = sorted({reason for reason in skips if "NOT EMULATED" in reason})
    if reasons:
        title = "kernels for other CPUs were NOT TESTED"
        terminalreporter.write_sep("!", title, yellow=True, bold=True)
        for reason in reasons:
            terminalreporter.write_line(reason)
