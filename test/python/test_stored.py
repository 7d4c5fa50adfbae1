"""What earlier releases saved still opens. stored/make.py adds a release's samples."""

from pathlib import Path

import pytest
import torch
from reference import FORMATS

import woqgemm
from woqgemm.bench import results, table

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/expected.pt"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def assert_right(folder, name, function):
    inputs, expected = torch.load(folder / "expected.pt")
    torch.testing.assert_close(function(*inputs).double(), expected[name], rtol=1e-5, atol=1e-5)


def assert_layers_are_right(folder, layers):
    for name in FORMATS:
        assert_right(folder, name, lambda x, *_, layer=layers[name]: layer(x))
    assert_right(folder, "rows", lambda x, index, scores: layers.rows(index))


def test_the_first_release_has_samples():
    assert RELEASES[0].name == "0.1.0"


def test_pickled_modules_and_weights(folder):
    objects = torch.load(folder / "objects.pt", weights_only=False)
    assert_layers_are_right(folder, objects["layers"])
    assert_right(folder, "experts", objects["experts"])
    for name in FORMATS:
        for weight in (objects["weights"][name], objects["packed"][name]):
            layer = woqgemm.WoqLinear(weight, objects["layers"][name].bias)
            assert_right(folder, name, lambda x, *_, layer=layer: layer(x))


def test_a_state_dict(folder):
    layers = torch.nn.ModuleDict({"rows": torch.nn.Embedding(8, 64)})
    layers["head"] = torch.nn.Linear(64, 8, bias=False)
    layers.head.weight = layers.rows.weight
    woqgemm.quantize_model(layers, precision="exact")
    for name in FORMATS:
        layers[name] = woqgemm.quantize_model(torch.nn.Linear(64, 8), name, precision="exact")
    layers.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_layers_are_right(folder, layers)


def test_an_exported_program(folder):
    program = torch.export.load(folder / "program.pt2").module()
    for name in (*FORMATS, "rows", "experts"):
        assert_right(folder, name, lambda *inputs, name=name: program(*inputs)[name])


def test_a_benchmark_report(folder):
    report = results.load(folder / "bench.json")
    [case] = report.cases
    assert (case.format, case.n, case.k, case.m) == ("int8", 64, 128, 1)
    assert all(result.seconds > 0 for result in case.results)
    assert "64x128" in table.case_table(case)
