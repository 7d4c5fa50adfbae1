"""What is public stays. public_api.txt only grows: run this file to add new lines to it."""

import argparse
import inspect
import itertools
import re
from pathlib import Path

import torch

import woqgemm
from woqgemm import ops
from woqgemm.cli.main import _build_parser

SNAPSHOT = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).parents[2]
HEADERS = ROOT / "csrc/include/woq"


def parameters(name, function):
    """A line for each, so that a new keyword or a new last argument changes no old line."""
    for i, p in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else i
        yield f"{name}({place}: {p.replace(annotation=p.empty)})"


def python_api():
    for name in woqgemm.__all__:
        value = getattr(woqgemm, name)
        yield f"woqgemm.{name}"
        yield from parameters(f"woqgemm.{name}", value)
        for member, item in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_"):
                yield f"woqgemm.{name}.{member}"
                if inspect.isfunction(item):
                    yield from parameters(f"woqgemm.{name}.{member}", item)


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


def commands():
    """Each flag, with a line for each of its choices, and each argument by its place."""
    (chooser,) = [a for a in _build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, parser in chooser.choices.items():
        places = itertools.count()
        for action in parser._actions:
            for flag in action.option_strings or [f"<{next(places)}>"]:
                yield f"woqgemm {name} {flag}"
                yield from (f"woqgemm {name} {flag} {choice}" for choice in action.choices or ())


def environment_variables():
    for pattern in ("csrc/**/*.cpp", "python/**/*.py"):
        for path in sorted(ROOT.glob(pattern)):
            yield from re.findall(r'"(WOQGEMM_\w+)"', path.read_text())


def current_api():
    return [*python_api(), *operators(), *cpp_api(), *commands(), *environment_variables()]


def test_nothing_public_was_removed_or_changed():
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - set(current_api())) == []


def test_everything_public_is_in_the_snapshot():
    assert sorted(set(current_api()) - set(SNAPSHOT.read_text().splitlines())) == []


if __name__ == "__main__":
    lines = dict.fromkeys([*SNAPSHOT.read_text().splitlines(), *current_api()])
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines))
