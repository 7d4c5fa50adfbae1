"""A wheel, an sdist and a git URL each install into a new environment, and run the demo there."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from checkpoints import tiny_models

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]

# The demo's first steps, which must need no compiler.
EAGER_JOB = """
import sys, torch, transformers, woqgemm

assert woqgemm.__file__.startswith(sys.prefix), woqgemm.__file__
model, tokens = transformers.AutoModelForCausalLM.from_pretrained("model"), torch.arange(9)[None]
expected = model(tokens).logits
model = woqgemm.quantize_model(model, "int8")
assert (model(tokens).logits - expected).norm() < 0.03 * expected.norm()
assert model.generate(tokens, min_new_tokens=4, max_new_tokens=4).shape == (1, 13)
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
def test_an_installed_package_runs_the_demo(source, clone, environment, tmp_path):
    python = environment / "python"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clone, cwd=tmp_path)
        target = next(tmp_path.glob("woqgemm-*-py3-none-linux*.whl"))
    elif source == "sdist":
        build = "import sys, setuptools.build_meta as b; b.build_sdist(sys.argv[1])"
        run(sys.executable, "-c", build, tmp_path, cwd=clone)
        target = next(tmp_path.glob("woqgemm-*.tar.gz"))
    else:
        target = f"git+file://localhost{clone}"  # older pips refuse such a URL without a host
    url = target if source == "git" else target.as_uri()
    run(python, "-m", "pip", "install", f"woqgemm[models] @ {url}", cwd=tmp_path)

    tiny_models.save(tmp_path / "model")
    tiny_models.save_tokenizer(tmp_path / "model")
    run(python, "-c", EAGER_JOB, cwd=tmp_path, PATH=str(environment), CXX="no-compiler")
    demo = shutil.copy(clone / "examples/demo.py", tmp_path)
    arguments = ("--model", "model", "--prompt", "w7 w8", "--tokens", "4")
    cache = tmp_path / "inductor"
    output = run(python, demo, *arguments, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=str(cache))
    assert "Model: model" in output
    assert re.search(r"up_proj.* fused +int8 .* \w+_(int16|bf16|fp32)", output), output
    assert "Warning" not in output
    assert "torch" in run(environment / "woqgemm", "info", cwd=tmp_path)
    package = next(environment.parent.glob("lib/python*/site-packages/woqgemm"))
    assert (package / "include/woq/linear.h").exists()
    assert (package / "libwoq_core.a").exists()
