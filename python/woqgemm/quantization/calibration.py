"""How large each layer's inputs are, on a sample of text."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

_WINDOW = 512


@torch.no_grad()
def input_mean_squares(model: Any, token_ids: Tensor) -> dict[str, Tensor]:
    """The mean square [K] of each input, by the name of every linear layer that the tokens reach.

    `model` is a transformers model, in float or quantized. All the experts of a layer get its input
    for gate and up, since a short text reaches each of them too seldom.
    """
    if model.main_input_name != "input_ids":
        raise ValueError(f"calibration takes text, and a {type(model).__name__} does not")
    if token_ids.numel() == 0:
        raise ValueError("the calibration text has no tokens")
    sums: dict[str, tuple[Tensor, int]] = {}

    def note(name: str, _: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        x = (*args, *named.values())[0]
        rows = x.reshape(-1, x.shape[-1])
        total, count = sums.get(name, (0, 0))
        sums[name] = total + rows.double().square().sum(0), count + len(rows)

    modules = dict(model.named_modules())
    modes = [(module, module.training) for module in modules.values()]
    hooks = [
        module.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
        for name, module in modules.items()
        if hasattr(module, "in_features") or hasattr(module, "nx") or name.endswith(".experts")
    ]
    try:
        _run(model.eval(), token_ids.flatten())
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes:
            module.training = training
    means = {name: (total / count).float() for name, (total, count) in sums.items() if count}
    for moe in [name for name in means if name.endswith(".experts")]:
        shared = means.pop(moe)
        for expert in range(getattr(modules[moe], "num_experts", 0)):
            means |= {f"{moe}.{expert}.{part}": shared for part in ("gate_proj", "up_proj")}
    return means


def _run(model: Any, token_ids: Tensor) -> None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # RoBERTa's positions start at 2.
    for window in token_ids.split(min(_WINDOW, positions - 2) if positions > 2 else _WINDOW):
        names = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
        model(**dict.fromkeys(names, window[None]))
