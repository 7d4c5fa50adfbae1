"""What `woqgemm quantize` writes: compressed-tensors where that can hold the model, or our own."""

import shutil
from pathlib import Path
from typing import Any

import safetensors

from woqgemm.checkpoints import reader, staging, write
from woqgemm.checkpoints.side_files import copy_all_but_weights
from woqgemm.checkpoints.source import Source
from woqgemm.checkpoints.tokenizer import load_tokenizer
from woqgemm.integrations.pretrained import bars_on_terminals, from_pretrained
from woqgemm.models.request import Request


def write_folder(source: Source, out: Path, format: str | None, **options: Any) -> str:
    """Returns what was written, in words. With no format, a quantized checkpoint keeps its own."""
    request = Request(format, **options)
    out = out.resolve()
    staging.require_free(out)
    with source.explaining_absence():
        checkpoint = reader.open_checkpoint(source)
    is_float = not checkpoint.quantized and source.gguf_name is None
    plan = write.plan(checkpoint, request) if is_float else None
    with staging.staged(out) as folder, bars_on_terminals():
        if source.gguf_name is None:
            copy_all_but_weights(source, folder)
        if plan is not None:
            write.write(plan, folder)
            size = plan.scheme.group_size
            return f"{plan.scheme.format} with {f'groups of {size}' if size else 'a scale a row'}"
        model = from_pretrained(source.name, format, revision=source.revision, **options)
        if source.gguf_name is not None:
            load_tokenizer(source, model.config).save_pretrained(folder)
        try:
            model.save_pretrained(folder, max_shard_size=write.SHARD_BYTES)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write in {out}: {error}") from error
        for path in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask
        method = model.config.to_dict().get("quantization_config", {}).get("quant_method")
        if method is None:
            raise ValueError(f"{type(model).__name__} has no layer left to quantize")
        return f"{format or ('int8' if is_float else 'its own formats')}, as a {method} checkpoint"
