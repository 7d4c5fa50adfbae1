"""A wheel, an sdist and a git URL each install into a new environment, and run a model there."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]

JOB = """
import sys, torch, woqgemm

assert woqgemm.__file__.startswith(sys.prefix), woqgemm.__file__
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 10))
x = torch.randn(5, 64)
with torch.no_grad():
    expected = model(x)
    model = woqgemm.quantize_model(model, "int8")
    if sys.argv[1] == "compiled":
        model = torch.compile(model, backend="woqgemm", fullgraph=True)
    assert (model(x) - expected).norm() < 0.02 * expected.norm()
"""


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The last commit, with nothing built."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "-q", ROOT, folder, cwd=ROOT)
    return folder


@pytest.fixture
def environment(tmp_path):
    """A new environment that borrows this one's torch, to spare its download."""
    prefix = tmp_path / "environment"
    run(sys.executable, "-m", "venv", prefix, cwd=tmp_path)
    site = next(prefix.glob("lib/python*/site-packages"))
    ours = Path(sysconfig.get_path("platlib"))
    for pattern in ("torch", "torch-*", "torchgen", "functorch", "nvidia*", "cuda*", "triton*"):
        for path in ours.glob(pattern):
            (site / path.name).symlink_to(path)
    return prefix / "bin"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_package_runs_a_model(source, clone, environment, tmp_path):
    python = environment / "python"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clone, cwd=tmp_path)
        target = next(tmp_path.glob("woqgemm-*-py3-none-linux*.whl"))
    elif source == "sdist":
        build = "import sys, setuptools.build_meta as b; b.build_sdist(sys.argv[1])"
        run(sys.executable, "-c", build, tmp_path, cwd=clone)
        target = next(tmp_path.glob("woqgemm-*.tar.gz"))
    else:
        target = f"git+{clone.as_uri()}"
    run(python, "-m", "pip", "install", target, cwd=tmp_path)

    run(python, "-c", JOB, "eager", cwd=tmp_path, PATH=str(environment), CXX="no-compiler")
    cache = tmp_path / "inductor"
    output = run(python, "-c", JOB, "compiled", cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=str(cache))
    assert "woqgemm" not in output, "the backend warned, so it may have called the prebuilt op"
    assert any("woq" in path.read_text() for path in cache.rglob("*.cpp"))
    assert "torch" in run(environment / "woqgemm", "info", cwd=tmp_path)
    package = next(environment.parent.glob("lib/python*/site-packages/woqgemm"))
    assert (package / "include/woq/linear.h").exists()
    assert (package / "libwoq_core.a").exists()
