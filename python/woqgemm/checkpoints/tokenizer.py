"""A checkpoint's tokenizer. transformers knows which files make one."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import transformers

from woqgemm.checkpoints.gguf.tokenizer import build_tokenizer
from woqgemm.checkpoints.source import MAX_JSON_BYTES, Source


def load_tokenizer(source: Source, config: Any) -> Any:
    if source.gguf_name is not None:
        path = source.find(source.gguf_name)
        assert path is not None
        return build_tokenizer(path)
    absent = FileNotFoundError(f"{source.name} has no tokenizer.json, nor any other tokenizer")
    if (path := source.find("tokenizer.json")) and path.stat().st_size > MAX_JSON_BYTES:
        source.read_json("tokenizer.json")  # refuses it
    try:
        tokenizer = _load(source, config=config, trust_remote_code=False)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the tokenizers package raises plain Exceptions
        if path is None and source.find("tokenizer_config.json") is None:
            raise absent from error
        raise ValueError(f"the tokenizer of {source.name} does not load: {error}") from error
    # With no files, transformers may make one that has nothing but its special tokens.
    if path is None and len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise absent
    return tokenizer


def _load(source: Source, **options: Any) -> Any:
    """A folder is read through links, so that its files may have any letter case and encoding."""
    load = transformers.AutoTokenizer.from_pretrained
    if source.folder is None:
        hub = {key: value for key, value in source.hub_options().items() if key != "variant"}
        return load(source.location, **hub, **options)
    with tempfile.TemporaryDirectory() as folder:
        for path in source.folder.absolute().iterdir():
            text = as_utf8(path)
            lower = path.with_name(path.name.lower())
            for name in {path.name, path.name if lower.exists() else lower.name}:
                (link := Path(folder, name)).unlink(missing_ok=True)
                if text is None:
                    link.symlink_to(path)
                else:
                    link.write_text(text, encoding="utf-8")
        return load(folder, **options)


def as_utf8(path: Path) -> str | None:
    """The text of a JSON file or template that is not plain UTF-8, which transformers needs."""
    if path.suffix.lower() not in (".json", ".jinja") or not path.is_file():
        return None
    with contextlib.suppress(OSError, UnicodeError), path.open("rb") as file:  # it may be unrelated
        encoding = json.detect_encoding(file.read(4))
        if encoding != "utf-8" and path.stat().st_size <= MAX_JSON_BYTES:
            return path.read_text(encoding)
    return None
