"""Opens a checkpoint of any format, and checks all that can be checked without its values."""

from typing import Any

from woqgemm.checkpoints import compressed, fp8, gpt_oss, gptq, packed, shards, staging
from woqgemm.checkpoints.entries import Checkpoint, Entry
from woqgemm.checkpoints.gguf.model import read_gguf
from woqgemm.checkpoints.settings import Settings
from woqgemm.checkpoints.source import Source

_READERS = {
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "auto-round": gptq.read_auto_round,
    "intel/auto-round": gptq.read_auto_round,
    "compressed-tensors": compressed.read_compressed,
    "fp8": fp8.read_fp8,
    "fbgemm-fp8": fp8.read_fp8,
    "mxfp8": fp8.read_fp8,
    "mxfp4": gpt_oss.read_gpt_oss,
    packed.METHOD: packed.read_packed,
}
# Before transformers knew these formats, their tools wrote a config file of their own.
_OLD_CONFIG_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# transformers would only warn about one of these left over, and run with the wrong weights.
_QUANTIZED_SUFFIXES = (
    ".qweight",
    ".qzeros",
    ".scales",
    ".g_idx",
    ".weight_packed",
    ".weight_scale",
    "_scale_inv",
    ".weight_global_scale",
    ".weight_zero_point",
    ".absmax",
    "_proj_blocks",
    "_proj_scales",
)


def open_checkpoint(source: Source) -> Checkpoint:
    if source.gguf_name is not None:
        return read_gguf(source, source.gguf_name)
    config = source.read_json("config.json")
    if config is None:
        if source.folder is not None and (source.folder / staging.SAVING).is_dir():
            raise FileNotFoundError(
                f"a save into {source.name} is under way, or was cut short; {staging.SAVING} there "
                "has the files that it has not put in place"
            )
        hint = "; name a GGUF file as owner/model:Q4_K_M, and check that the hub is in reach"
        raise FileNotFoundError(f"{source.name} has no config.json{'' if source.folder else hint}")
    entries = shards.list_tensors(source)
    method = None
    if found := _quantization(source, config, entries):
        method, settings = found
        if method not in _READERS:
            raise ValueError(
                f"{_first_quantized(entries) or 'config.json'}: the quantization scheme "
                f"{method!r} is unknown; {', '.join(_READERS)} and GGUF are supported"
            )
        _READERS[method](entries, settings)
        source.is_ordinary &= method == packed.METHOD
    refuse_quantized(entries, method)
    return Checkpoint(config, entries)


def refuse_quantized(entries: dict[str, Entry], method: str | None) -> None:
    if name := _first_quantized(entries):
        cause = f"is no part of a {method} layer" if method else "has no quantization_config"
        raise ValueError(f"{name}: this quantized tensor {cause}")


def _quantization(
    source: Source, config: dict[str, Any], entries: dict[str, Entry]
) -> tuple[str, Settings] | None:
    """Takes the scheme's name and settings out of `config`."""
    keys = [key for key in config if key.lower() in ("quantization_config", "compression_config")]
    for values in [config.pop(key) for key in keys]:
        if values is not None:
            settings = Settings("quantization_config", values)
            method = settings.word("quant_method").replace("_", "-")
            has_own_file = method in ("gptq", "awq")
            return method, _with_own_file(source, settings) if has_own_file else settings
    if _first_quantized(entries):
        for file, method in _OLD_CONFIG_FILES.items():
            if (values := source.read_json(file)) is not None:
                settings = Settings(file, values)
                return settings.word("quant_method", default=method), settings
    return None


def _with_own_file(source: Source, settings: Settings) -> Settings:
    """GPTQModel goes by its own file, and transformers drops the keys that it does not know."""
    own = Settings("quantize_config.json", source.read_json("quantize_config.json") or {})
    stated = {key: value for key, value in settings.values.items() if value is not None}
    return Settings(settings.where, own.values | stated)


def _first_quantized(entries: dict[str, Entry]) -> str | None:
    return next((name for name in entries if name.endswith(_QUANTIZED_SUFFIXES)), None)
