"""A GGUF file's `general.sampling` keys, as entries of a generation config.

Those that transformers lacks keep the names under which llama.cpp's converter reads them from
generation_config.json. The commands apply them, and `generate` does not.
"""

from typing import Any

from woqgemm.checkpoints.settings import Settings

_NUMBERS = ("temp", "top_p", "min_p", "xtc_probability", "xtc_threshold", "penalty_repeat")
_NUMBERS_OF_MIROSTAT = ("mirostat_tau", "mirostat_eta")
_INTEGERS = ("top_k", "penalty_last_n", "mirostat")
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_PENALTIES = ("repetition_penalty", "penalty_last_n")


def sampling_settings(metadata: Settings) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in (*_NUMBERS, *_NUMBERS_OF_MIROSTAT, *_INTEGERS, "sequence"):
        if not metadata.has(key := f"general.sampling.{name}"):
            continue
        if name == "sequence":
            found[name] = metadata.word(key)
        elif name in _INTEGERS:
            found[name] = metadata.integer(key)
        else:  # stored in fp32, so 0.6 reads as 0.60000002
            found[_RENAMED.get(name, name)] = float(f"{metadata.number(key):.7g}")
    if found.get("mirostat", 0) not in (0, 1, 2):
        raise ValueError(f"general.sampling.mirostat is {found['mirostat']}; it must be 0, 1 or 2")
    if "top_k" in found:
        found["top_k"] = max(found["top_k"], 0)
    penalties = {name: found[name] for name in _PENALTIES if name in found}
    samples = found != penalties and found.get("temperature", 1) > 0
    return found | {"do_sample": True} if samples else penalties
