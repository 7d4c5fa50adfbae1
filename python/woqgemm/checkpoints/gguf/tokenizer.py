"""A tokenizer that gives llama.cpp's token ids, from a GGUF file and nothing beside it.

transformers' converter splits text for few of the names that files give, never takes a word whole
as Llama 3 does, and prefers a tokenizer.json that lies in the same folder.
"""

from pathlib import Path
from typing import Any

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from woqgemm.checkpoints.gguf.file import read_header
from woqgemm.checkpoints.gguf.splits import SPLITTINGS
from woqgemm.checkpoints.gguf.vocabulary import array, end_tokens, special_id
from woqgemm.checkpoints.settings import Settings
from woqgemm.core.errors import naming

_SPACE = "▁"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# gpt-oss's answer cannot be told from its reasoning without these, so they are never hidden.
_SHOWN = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_TEMPLATE = "tokenizer.chat_template"


def build_tokenizer(path: Path) -> Any:
    metadata = Settings("the GGUF metadata", read_header(path)[0])
    with naming(path):
        return _build(metadata)


def _build(metadata: Settings) -> Any:
    kind = metadata.word("tokenizer.ggml.model")
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    if kind not in builders:
        known = ", ".join(builders)
        raise ValueError(f"tokenizer.ggml.model {kind!r} is not supported; {known} are")
    tokens = [t or f"[EMPTY_{i}]" for i, t in enumerate(array(metadata, "tokens", str))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if not tokens or len(vocabulary) < len(tokens):
        raise ValueError("tokenizer.ggml.tokens is missing, or holds a token twice")
    ids = {role: special_id(metadata, name, tokens) for role, name in _ROLES.items()}
    roles = {role: tokens[index] for role, index in ids.items() if index is not None}
    backend, adds_bos = builders[kind](metadata, vocabulary)
    backend.add_tokens(_unsplit_tokens(metadata, tokens))

    def added(end: str, usual: bool) -> list[str]:
        is_forced = (kind, end) == ("gemma4", "bos")  # its first files say no, in error
        if not (metadata.flag(f"tokenizer.ggml.add_{end}_token", default=usual) or is_forced):
            return []
        if f"{end}_token" not in roles:
            raise ValueError(f"tokenizer.ggml.{end}_token_id is missing, and texts need that token")
        return [f"{end}_token"]

    before, after = added("bos", adds_bos), added("eos", False)
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[{"id": r, "ids": [ids[r]], "tokens": [roles[r]]} for r in before + after],
    )
    templates = _chat_templates(metadata, roles["bos_token"] if before else None)
    # transformers takes a token with a role out of any text, so an ordinary token gets its role
    # only for a template's sake.
    unsplit = backend.get_added_tokens_decoder()
    named = {r: unsplit.get(ids[r], t) for r, t in roles.items() if templates or ids[r] in unsplit}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=templates, **named
    )


def _byte_level(metadata: Settings, vocabulary: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether such a one adds BOS where the file does not say."""
    name = metadata.word("tokenizer.ggml.pre", default="") or "default"
    if name not in SPLITTINGS:
        raise ValueError(f"tokenizer.ggml.pre {name!r} is not supported")
    metadata.refuse_other_than({"tokenizer.ggml.metaspace.prepend_scheme": ("never",)})
    splitting, merges = SPLITTINGS[name], _merges(metadata, vocabulary)
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words)
    )
    cuts = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _merges(metadata: Settings, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    if not metadata.has("tokenizer.ggml.merges"):
        raise ValueError("tokenizer.ggml.merges is missing")
    pairs = (merge.partition(" ") for merge in dict.fromkeys(array(metadata, "merges", str)))
    return [
        (a, b) for a, _, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary
    ]


def _gemma4(metadata: Settings, vocabulary: dict[str, int]) -> tuple[Any, bool]:
    """SentencePiece's alphabet, with merges of its own, which stop only at line breaks."""
    metadata.refuse_other_than({"tokenizer.ggml.metaspace.prepend_scheme": ("never",)})
    merges = _merges(metadata, vocabulary)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\n+"), "isolated")
    backend.decoder = decoders.Sequence(_with_spaces_and_bytes())
    return backend, True


def _with_spaces_and_bytes() -> list[Any]:
    return [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]


def _sentencepiece(metadata: Settings, vocabulary: dict[str, int]) -> tuple[Any, bool]:
    scores = _for_each_token(metadata, "scores", (int, float), len(vocabulary), 0.0)
    merges = generate_merges(vocabulary, dict(zip(vocabulary, scores, strict=True)))
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    encode: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decode = _with_spaces_and_bytes()
    if metadata.flag("tokenizer.ggml.add_space_prefix", default=True):
        encode.append(normalizers.Prepend(_SPACE))  # also after each special token
        decode.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encode), decoders.Sequence(decode)
    return backend, True


def _for_each_token(
    metadata: Settings, name: str, item: type | tuple[type, ...], count: int, usual: object
) -> list[Any]:
    values = array(metadata, name, item) or [usual] * count
    if len(values) < count:
        raise ValueError(f"tokenizer.ggml.{name} has {len(values)} values for {count} tokens")
    return values[:count]


def _unsplit_tokens(metadata: Settings, tokens: list[str]) -> list[Any]:
    """Those that are found in a text before it is cut into words."""
    types = _for_each_token(metadata, "token_type", int, len(tokens), TokenType.NORMAL)
    ends = end_tokens(tokens)
    model = metadata.word("general.name", default="")
    eats_spaces = "phi-3" in model or "phi3" in model
    found = []
    for token, kind in zip(tokens, types, strict=True):
        shown = token in _SHOWN and token not in ends
        hidden = not shown and (token in ends or kind in (TokenType.CONTROL, TokenType.UNKNOWN))
        if shown or hidden or kind == TokenType.USER_DEFINED:
            rstrip = eats_spaces and token not in ("<unk>", "<s>", "<|endoftext|>")
            found.append(
                tokenizers.AddedToken(token, special=hidden, normalized=False, rstrip=rstrip)
            )
    return found


def _chat_templates(metadata: Settings, bos: str | None) -> str | dict[str, str] | None:
    """transformers adds no token to a chat, so a template that leaves BOS out is given it."""
    templates = {}
    for key, template in metadata.values.items():
        if isinstance(template, str) and f"{key}.".startswith(f"{_TEMPLATE}."):
            lacks_bos = bos is not None and "bos_token" not in template and bos not in template
            name = key.removeprefix(_TEMPLATE).lstrip(".") or "default"
            templates[name] = "{{ bos_token }}" + template if lacks_bos else template
    return templates if templates.keys() - {"default"} else templates.get("default")
