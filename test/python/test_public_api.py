"""What the manual shows stays. Run this file to add what is new in it to public_api.txt."""

import argparse
import inspect
import itertools
import re
from pathlib import Path

import torch

import woqgemm
from woqgemm import blocks, ops
from woqgemm.cli.main import _build_parser

SNAPSHOT = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).parents[2]
HEADERS = ROOT / "csrc/include/woq"
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


def parameters(name, function):
    """A line for each, so that a new keyword or a new last argument changes no old line."""
    for i, p in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else i
        if p.name != "self":
            yield f"{name}({place}: {p.replace(annotation=p.empty)})"


def python_api(shows):
    for module, names in ((woqgemm, woqgemm.__all__), (blocks, vars(blocks))):
        for name in names:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            is_ours = module is woqgemm or inspect.isfunction(value)
            if not is_ours or name.startswith("_") or not shows(rf"[`.]{name}\b"):
                continue
            yield full
            yield from parameters(full, value)
            for member, item in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_") and shows(rf"`{member}[`(]", about=name):
                    yield f"{full}.{member}"
                    if inspect.isfunction(item):
                        yield from parameters(f"{full}.{member}", item)


def operators():
    """Those that an exported program can hold."""
    for op in vars(ops).values():
        if isinstance(op, torch._ops.OpOverload) and torch.Tag.pt2_compliant_tag in op.tags:
            yield str(op._schema)


def cpp_api():
    """Each declaration, under the type that holds it, and with its place if it is a field."""
    for header in sorted(HEADERS.glob("*.h")):
        code = re.sub(r"//.*|^#.*", "", header.read_text(), flags=re.MULTILINE)
        code = re.sub(r"private:.*?(?=^};)", "", code, flags=re.DOTALL | re.MULTILINE)
        code = re.sub(r"(\)(?: const)?)\s*(?::[^{;]*)?{[^{}]*}", r"\1;", code)  # inline bodies
        code = code.replace("public:", "")
        for scope in re.finditer(
            r"^(?:struct|class|enum)[^;{]*{.*?};$", code, re.DOTALL | re.MULTILINE
        ):
            title, _, body = " ".join(scope[0][:-2].split()).partition(" {")
            members = [m.strip() for m in body.split("," if "enum" in title else ";") if m.strip()]
            for i, member in enumerate(members):
                yield f"{header.name}: {title}: {'' if '(' in member else f'{i}: '}{member}"
            code = code.replace(scope[0], "")
        for declaration in re.findall(r"^(?:WOQ_API|using|inline)[^;]*;", code, re.MULTILINE):
            yield f"{header.name}: {' '.join(declaration.split())}"


def commands(shows):
    """Each argument by its place, and each flag and choice that the manual has."""
    (chooser,) = [a for a in _build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, parser in chooser.choices.items():
        places = itertools.count()
        for action in parser._actions:
            if not action.option_strings:
                yield f"woqgemm {name} <{next(places)}>"
            for flag in action.option_strings:
                if shows(rf"(?<![\w-]){flag}(?![\w-])"):
                    yield f"woqgemm {name} {flag}"
                for choice in action.choices or ():
                    if shows(rf"{flag}[ =]{choice}\b"):
                        yield f"woqgemm {name} {flag} {choice}"


def environment_variables(shows):
    for pattern in ("csrc/**/*.cpp", "python/**/*.py"):
        for path in sorted(ROOT.glob(pattern)):
            yield from filter(shows, re.findall(r'"(WOQGEMM_\w+)"', path.read_text()))


def in_the_manual(pattern, about=None):
    """With `about`, only in the section of the Python reference that has that title."""
    if about is None:
        return re.search(pattern, MANUAL) is not None
    section = re.search(rf"^## {about}\n.*?(?=^## |\Z)", MANUAL, re.DOTALL | re.MULTILINE)
    return section is not None and re.search(pattern, section[0]) is not None


def api(shows):
    """The headers are the C and C++ reference, and exported programs hold the operators."""
    shown = [*python_api(shows), *commands(shows), *environment_variables(shows)]
    return [*shown, *operators(), *cpp_api()]


def test_nothing_public_was_removed_or_changed():
    existing = set(api(lambda *_, **__: True))
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - existing) == []


def test_all_that_the_manual_shows_is_in_the_snapshot():
    assert sorted(set(api(in_the_manual)) - set(SNAPSHOT.read_text().splitlines())) == []


if __name__ == "__main__":
    lines = dict.fromkeys([*SNAPSHOT.read_text().splitlines(), *api(in_the_manual)])
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines))
