"""Copies the files of a model's folder besides its config and weights."""

import json
import shutil
from pathlib import Path

from woqgemm.checkpoints.source import MAX_JSON_BYTES, Source
from woqgemm.checkpoints.tokenizer import as_utf8
from woqgemm.core.errors import naming

# No library lists these, a mirror of the hub may not list a repository, and to copy whatever is
# there would take a folder's private files along.
_SIDE_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json"),
    *("LICENSE", "LICENSE.txt", "NOTICE"),
)
_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")


def copy_all_but_weights(source: Source, folder: Path) -> None:
    configs = [path.name for path in source.local_files("_config.json")]
    for name in (*_SIDE_FILES, *configs, *_module_files(source)):
        if not (folder / name).exists() and "quant" not in name and (path := source.find(name)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in _SIDE_FILES and name.endswith(".json"):
                source.read_json(name)  # refuses a damaged one
            if (text := as_utf8(path)) is None:
                shutil.copyfile(path, folder / name)
            else:
                (folder / name).write_text(text, encoding="utf-8")


def _module_files(source: Source) -> list[str]:
    """sentence-transformers keeps each step after the model in a folder that modules.json names."""
    if (path := source.find("modules.json")) is None:
        return []
    with naming(path), path.open("rb") as file:
        modules = json.loads(file.read(min(path.stat().st_size, MAX_JSON_BYTES)))
        if not isinstance(modules, list) or not all(isinstance(m, dict) for m in modules):
            raise ValueError("it must hold a list of objects")
    names = ["modules.json"]
    for module in filter(None, (str(module.get("path") or "") for module in modules)):
        source.find(f"{module}/config.json")  # refuses a path that leads out of the folder
        if source.folder is None:
            names += [f"{module}/{name}" for name in _OF_A_MODULE]
        else:
            paths = (source.folder / module).rglob("*") if Path(module).parts else ()
            names += [str(path.relative_to(source.folder)) for path in paths]
    return names
