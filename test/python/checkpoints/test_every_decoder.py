"""Every type of causal model in transformers, with programs against the same model without.

`pytest -m slow -k test_a_decoder_of_each_type -rP` prints what stays torch's in each.
"""

import copy

import huggingface_hub
import pytest
import small_configs
import torch

import woqgemm
from woqgemm.hf.accelerate import restore, runner_of
from woqgemm.program.lowering import Executable

# Between them: sliding and shared keys, recurrent and convolution layers, sinks, latent attention.
ALWAYS = ("gemma3_text", "gemma4_text", "qwen3_5_text", "lfm2", "gpt_oss", "deepseek_v3")
PROMPT = torch.randint(3, 60, (2, 5), generator=torch.Generator().manual_seed(0))
NEW_TOKENS = 2 * small_configs.WINDOW + 2


def logits_of(model, rows=1, count=NEW_TOKENS):
    """Every model is given the same tokens, whichever it would choose."""
    mask = (torch.arange(5) >= torch.tensor([[0], [2]])).long()[:rows]
    return torch.stack(
        model.generate(
            input_ids=PROMPT[:rows],
            attention_mask=mask,
            max_new_tokens=count,
            eos_token_id=None,
            pad_token_id=0,
            do_sample=False,
            use_cache=True,
            prefix_allowed_tokens_fn=lambda row, tokens: [3 + (7 * len(tokens) + row) % 50],
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ALWAYS else pytest.mark.slow)
        for kind in sorted(small_configs.DECODERS)
    ],
)
def test_a_decoder_of_each_type(kind, monkeypatch, record_property):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    original = small_configs.small_decoder(kind, lambda model: logits_of(model, 2, 3))
    fast = woqgemm.quantize_model(original, precision="exact")
    restore(plain := copy.deepcopy(fast))
    for rows in (2, 1):
        actual, expected = logits_of(fast, rows), logits_of(plain, rows)
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()

    runners = [runner_of(module) for module in fast.modules()]
    layers = [r.last for r in runners if r and not r.follower and r.last]
    as_programs = bool(layers) and all(isinstance(last, Executable) for last in layers)
    record_property("runs_as_programs", as_programs)
    print(kind, "runs as programs" if as_programs else "does not", woqgemm.explain(fast))
    assert as_programs or kind not in ALWAYS
