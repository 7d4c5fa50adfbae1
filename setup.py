"""Builds the operator library with CMake, and puts it in one wheel for every Python and torch."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def find_torch() -> Path | None:
    """Returns torch's folder, looking through pip's build isolation to spare a large download."""
    spec = importlib.util.find_spec("torch")
    folders = [Path(spec.origin).parent] if spec and spec.origin else []
    folders.append(Path(sysconfig.get_path("platlib")) / "torch")
    return next((f for f in folders if (f / "include/torch/csrc/stable/c/shim.h").exists()), None)


def find_json_headers() -> str:
    """Returns the folder with nlohmann/json that pip installed for this build, if it did."""
    spec = importlib.util.find_spec("nlohmann_json")
    return str(Path(spec.origin).with_name("include")) if spec and spec.origin else ""


class CMakeBuild(build_ext):
    def run(self) -> None:
        # WOQ_BUILD_DIR names a build tree to reuse, such as the one that `make build` leaves.
        tree = os.environ.get("WOQ_BUILD_DIR")
        if tree is None:
            tree = str(Path(self.build_temp).resolve())
            self.configure(tree)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
        subprocess.run(["cmake", "--build", tree, "-t", "woqgemm_ops", "-j", jobs], check=True)

        in_place = self.inplace or self.editable_mode
        prefix = ROOT / "python" if in_place else Path(self.build_lib).resolve()
        for component in ["python"] if in_place else ["python", "python_data"]:
            install = ["cmake", "--install", tree, "--prefix", prefix, "--component", component]
            subprocess.run(install, check=True)

    def configure(self, tree: str) -> None:
        # An earlier build's cache names tools of an isolated environment that is gone.
        shutil.rmtree(tree, ignore_errors=True)
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INCLUDE_PATH": find_json_headers(),
            "Python_EXECUTABLE": sys.executable,
            "WOQ_TORCH_DIR": find_torch(),
            "WOQ_BUILD_TORCH": "ON",
            "WOQ_BUILD_TESTS": "OFF",
            "WOQ_BUILD_BENCHMARKS": "OFF",
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(["cmake", "-S", ROOT, "-B", tree, "-G", "Ninja", *defines], check=True)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The library links LibTorch's stable ABI, and nothing of Python's.
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("woqgemm.libwoqgemm_ops", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": PlatformWheel},
    setup_requires=["nlohmann-json==3.12.0", *([] if find_torch() else ["torch>=2.13"])],
    options={"build": {"build_base": "build-wheel"}},
)
