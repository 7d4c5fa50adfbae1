"""Every type of model in transformers: quantized in memory and while loading, saved, reloaded."""

import copy

import huggingface_hub
import pytest
import reference
import small_configs
import torch
from small_configs import output

import woqgemm
from woqgemm import WoqLinear
from woqgemm.models.experts import WoqExperts

UNUSUAL = ("ibert", "inkling2_text", "jamba", "qwen3_vl_moe")  # each has a rule to itself


def assert_same(model, other, inputs):
    """The state too, since the inputs do not reach every part of every model."""
    assert inputs is None or torch.equal(output(model, inputs), output(other, inputs))
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in UNUSUAL else pytest.mark.slow)
        for kind in sorted(small_configs.CLASSES)
    ],
)
def test_a_model_of_each_type(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    original, inputs = small_configs.save_small_model(kind, tmp_path / "float")
    model = woqgemm.quantize_model(copy.deepcopy(original), precision="exact")
    if not any(isinstance(module, WoqLinear | WoqExperts) for module in model.modules()):
        pytest.skip("it has no linear layer")
    assert model.num_parameters() == original.num_parameters()
    model.save_pretrained(tmp_path / "int8")
    for name in ("float", "int8"):
        assert_same(woqgemm.from_pretrained(tmp_path / name, precision="exact"), model, inputs)

    found = inputs and output(model, inputs)
    rounded = dict(model.dequantize().named_parameters(remove_duplicate=False))
    for name, parameter in list(original.named_parameters(remove_duplicate=False)):
        assert (rounded[name] - parameter).float().norm() <= 0.02 * parameter.float().norm(), name
        owner, _, leaf = name.rpartition(".")
        original.get_submodule(owner)._parameters[leaf] = rounded[name]
    if inputs is None:
        pytest.skip("its weights are right, but it needs inputs of its own kind to give logits")
    # With int8's values, the float model must give the same logits but for fp32's rounding.
    assert reference.relative_error(found, output(original, inputs).double()) < 1e-4
