"""Which of a repository's or a folder's GGUF files is the model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

# Files that go with a model, and parts of one after the first.
_NOT_A_MODEL = re.compile(
    r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-|-(?!00001)\d{5}-of-\d{5}\.gguf$"
)


def model_file(where: str, files: Iterable[str], tag: str | None) -> str | None:
    """`tag` is a type, such as Q4_K_M, that stands in the file's name as a word of its own."""
    ggufs = sorted(name for name in files if name.lower().endswith(".gguf"))
    models = [name for name in ggufs if not _NOT_A_MODEL.search(PurePosixPath(name).name.lower())]
    models = found = models or ggufs[:1]
    if tag is not None:
        word = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
        found = [name for name in models if word.search(name)]
        if not found:
            others = f"; it has {', '.join(models)}" if models else ""
            raise FileNotFoundError(f"{where} has no GGUF file of type {tag}{others}")
        shortest = min(map(len, found))  # Q4_K_M, and not UD-Q4_K_M
        found = [name for name in found if len(name) == shortest]
    if len(found) > 1:
        raise ValueError(f"{where} holds several GGUF files; name one: {', '.join(found)}")
    return found[0] if found else None
