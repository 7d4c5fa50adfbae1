"""The manual's ```python blocks run as they stand, a page's blocks in order in one namespace."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


def test_the_manual_has_examples():
    assert PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, restore_threads):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "example"}
    # An example may call enable(), which must not outlast the page.
    hook = "joint_custom_pre_pass"
    torch.compiler.reset()
    with torch._inductor.config.patch({hook: getattr(torch._inductor.config, hook)}):
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # so that line numbers are right
            exec(compile(padding + block[1], str(page), "exec"), namespace)
