"""The manual's examples: Python runs, in one namespace a page; C++ compiles; commands parse."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoints import tiny_models
from compiling import INDUCTOR_DEFAULTS, start_afresh

from woqgemm.cli.main import _build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """Each is padded, so that an error gives its line in the page."""
    text = page.read_text()
    found = re.finditer(rf"^```{language}\b.*?\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def pages_with(language):
    """tools.md needs real models, and test_real_models.py runs it."""
    pages = [page for page in PAGES if blocks(page, language) and page.name != "tools.md"]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def surroundings(tmp_path, monkeypatch):
    """A folder stands in for the hub's model, and one rank for torchrun's."""
    monkeypatch.chdir(tmp_path)
    tiny_models.save("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_models.save_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copy(ROOT / "LICENSE", tmp_path)
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (rank | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    start_afresh()
    with torch._inductor.config.patch(INDUCTOR_DEFAULTS):
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def run_python(page):
    namespace = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    return namespace


@pages_with("python")
def test_python_runs(page, surroundings):
    run_python(page)


@pages_with("cpp")
def test_cpp_compiles(page):
    operands = "const void* codes, const void* scales, const void* x, void* y, int m, int n, int k"
    for block in blocks(page, "cpp"):
        includes, _, body = block.rpartition(">\n")
        source = f"{includes}>\nvoid example({operands}) {{{body}}}"
        command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/csrc/include", "-xc++", "-"]
        subprocess.run(command, input=source, text=True, check=True)


def test_commands_parse():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"(?:^|-m )woqgemm (.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        _build_parser().parse_args(shlex.split(command, comments=True))
