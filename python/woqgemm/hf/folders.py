"""What `woqgemm quantize` writes: what `save_pretrained` does, or a folder for other runtimes."""

from pathlib import Path
from typing import Any

from woqgemm.checkpoints import config, reader, staging
from woqgemm.checkpoints.side_files import copy_all_but_weights
from woqgemm.checkpoints.source import Source
from woqgemm.checkpoints.tokenizer import load_tokenizer
from woqgemm.core.memory import fitting
from woqgemm.hf import export, saving
from woqgemm.hf.pretrained import bars_on_terminals, from_pretrained
from woqgemm.models.request import Request


def write_folder(source: Source, out: Path, format: str | None, **options: Any) -> str:
    """Returns what was written, in words. With no format, a quantized checkpoint keeps its own."""
    Request(format, **options)  # refuses bad options before anything is written
    out = out.resolve()
    staging.require_free(out)
    with staging.staged(out) as folder, bars_on_terminals():
        model = from_pretrained(source.name, format, revision=source.revision, **options)
        if not getattr(model, "is_quantized", False):
            raise ValueError(f"{type(model).__name__} has no layer left to quantize")
        _write_side_files(source, folder, model.config)
        saving.write(model, folder, max_shard_size=export.SHARD_BYTES)
    return ", ".join(saving.formats_of(model))


def export_folder(source: Source, out: Path, format: str | None, **options: Any) -> str:
    """As `write_folder`, in compressed-tensors. It warns of each thing that it has to change."""
    request = Request(format, **options)
    out = out.resolve()
    staging.require_free(out)
    with fitting(f"the model {source.name}", "allow the command more"), source.explaining_absence():
        checkpoint = reader.open_checkpoint(source)
        plan = export.plan(checkpoint, request)
    with staging.staged(out) as folder, bars_on_terminals():
        _write_side_files(source, folder, plan.blueprint.model.config)
        if source.gguf_name is not None:
            config.generation_config(source, checkpoint).save_pretrained(folder)
        export.write(plan, folder)
    return f"{export.describe(plan.scheme)}, as compressed-tensors"


def _write_side_files(source: Source, folder: Path, model_config: Any) -> None:
    if source.gguf_name is None:
        copy_all_but_weights(source, folder)
    else:
        load_tokenizer(source, model_config).save_pretrained(folder)
