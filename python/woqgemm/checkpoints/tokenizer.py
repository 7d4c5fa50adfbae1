"""A checkpoint's tokenizer, and the other small files that go with its weights."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from woqgemm.checkpoints.gguf.tokenizer import build_tokenizer
from woqgemm.checkpoints.source import Source

_SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "normalizer.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "LICENSE.txt",
    "NOTICE",
)


def copy_side_files(source: Source, folder: Path) -> None:
    """Text is written as plain UTF-8, since transformers refuses a byte-order mark."""
    for name in _SIDE_FILES:
        if (path := source.find(name)) is None:
            continue
        if name.endswith(".json"):
            write_json(folder / name, source.read_json(name))
        elif name.endswith(".jinja"):
            (folder / name).write_text(path.read_text(encoding="utf-8-sig"), encoding="utf-8")
        else:
            shutil.copyfile(path, folder / name)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def load_tokenizer(source: Source, config: Any) -> Any:
    if source.gguf_name is not None:
        path = source.find(source.gguf_name)
        assert path is not None
        return build_tokenizer(path)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        copy_side_files(source, folder)
        if not any(path.name.startswith(("tokenizer", "vocab", "s")) for path in folder.iterdir()):
            raise FileNotFoundError(f"{source.name} has no tokenizer.json, nor any other tokenizer")
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
