"""examples/checkpoint, on folders that `woqgemm quantize` writes."""

import subprocess
from pathlib import Path

import pytest
import torch
from checkpoints import tiny_models

import woqgemm
from woqgemm import ops
from woqgemm.cli.main import main

ROOT = Path(__file__).parents[3]
LAYER = "model.layers.1.self_attn.k_proj"


@pytest.fixture(scope="module")
def multiply(tmp_path_factory):
    program = tmp_path_factory.mktemp("example") / "layer"
    command = ["c++", "-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/csrc/include"]
    command += [ROOT / "examples/checkpoint/layer.cpp", ops.LIBRARY_PATH.with_name("libwoq_core.a")]
    subprocess.run([*command, "-fopenmp", "-o", program], check=True)

    def multiply(folder, layer, x):
        text = " ".join(map(str, x.flatten().tolist()))
        return subprocess.run([program, folder, layer], input=text, text=True, capture_output=True)

    return multiply


def quantize(tmp_path, *options):
    tiny_models.save(tmp_path / "float", "qwen2")
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "out"), *options]) == 0
    return tmp_path / "out"


@pytest.mark.parametrize(
    "options",
    [
        "--format int8",
        "--format int8 --group-size 32 --asymmetric",
        "--format int4 --group-size 32",
        "--format int4 --group-size 16 --asymmetric",
        "--format mxfp4",
    ],
)
@pytest.mark.parametrize("export", [[], ["--export", "compressed-tensors"]])
def test_it_multiplies_by_the_layer_that_python_loads(tmp_path, multiply, options, export):
    folder = quantize(tmp_path, *options.split(), *export)
    layer = woqgemm.from_pretrained(folder, dtype=torch.float32).get_submodule(LAYER)
    x = torch.randn(3, layer.in_features, generator=torch.Generator().manual_seed(0))
    done = multiply(folder, LAYER, x)
    assert done.returncode == 0, done.stderr
    y = torch.tensor([list(map(float, line.split())) for line in done.stdout.splitlines()])
    assert layer.bias.any()
    expected = x.double() @ layer.packed_weight.dequantize().double().T + layer.bias.double()
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=1e-5)


def test_it_names_what_is_wrong(tmp_path, multiply):
    folder, x = quantize(tmp_path), torch.ones(64)
    assert "no quantized layer model.norm" in multiply(folder, "model.norm", x).stderr
    assert "rows of 64 numbers" in multiply(folder, LAYER, x[1:]).stderr
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:100])
    done = multiply(folder, LAYER, x)
    assert done.returncode == 1 and "cut short" in done.stderr
