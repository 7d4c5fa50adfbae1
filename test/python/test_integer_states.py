"""Earlier releases held GGUF's Q8_0, Q4_0 and Q4_1 as int8 and int4, and saved them so."""

import gguf
import pytest
import torch

import woqgemm
from woqgemm.weights import as_integers


def layer_of(format, seed):
    floats = torch.randn(24, 96, generator=torch.Generator().manual_seed(seed)).numpy()
    kind = gguf.GGMLQuantizationType[format.upper()]
    data = gguf.quantize(floats, kind)
    weight = woqgemm.QuantizedWeight(torch.from_numpy(data), None, format)
    return woqgemm.WoqLinear(weight), torch.from_numpy(gguf.dequantize(data, kind))


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_1"])
@pytest.mark.parametrize("saved_as", ["integers", "blocks"])
@pytest.mark.parametrize("form", ["tagged", "untagged", "shards", "shards backwards"])
def test_a_state_loads_into_a_layer_of_blocks(format, saved_as, form):
    (source, values), (layer, _) = layer_of(format, 0), layer_of(format, 1)
    if saved_as == "integers":
        source = woqgemm.WoqLinear(as_integers(source.packed_weight.unpack()))
    items = [
        item for item in source.state_dict().items() if form == "tagged" or item[0] != "format"
    ]
    if form.startswith("shards"):
        for item in items[:: -1 if "backwards" in form else 1]:
            layer.load_state_dict(dict([item]), strict=False)
    else:
        layer.load_state_dict(dict(items))
    assert layer.format == source.format
    assert torch.equal(layer.packed_weight.dequantize(), values)


def test_another_format_of_four_bits_is_still_refused():
    state = woqgemm.WoqLinear(
        woqgemm.quantize(torch.ones(24, 96), "nf4", group_size=32)
    ).state_dict()
    with pytest.raises(RuntimeError, match="the state has format=nf4; the layer has q4_0"):
        layer_of("q4_0", 0)[0].load_state_dict(state)
