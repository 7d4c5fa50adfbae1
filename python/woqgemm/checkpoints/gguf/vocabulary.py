"""A GGUF file's tokens, and what llama.cpp makes of the special ones."""

from typing import Any

from woqgemm.checkpoints.gguf.file import StoredArray
from woqgemm.checkpoints.settings import Settings

# Many files give no id for the token that ends a turn, so llama.cpp knows these by their text.
_ENDS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<end_of_utterance>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<|ifm|im_end|>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>"),
}
# So do those that part the files of a repository: by their id, or else by their text.
_FILE_MARKS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def array(metadata: Settings, name: str, item: type | tuple[type, ...]) -> list[Any]:
    """tokenizer.ggml.NAME, which is empty if the file has none."""
    key = f"tokenizer.ggml.{name}"
    stored = metadata.values.get(key)
    if stored is None:
        return []
    values = stored.read() if isinstance(stored, StoredArray) else None
    if values is None or (values and not isinstance(values[0], item)):
        raise ValueError(f"{key} in {metadata.where} is {stored!r:.80}, of the wrong type")
    return values


def special_id(metadata: Settings, name: str, tokens: list[str]) -> int | None:
    """An id outside the vocabulary counts as none."""
    is_sentencepiece = metadata.word("tokenizer.ggml.model", default="") == "llama"
    usual = _SENTENCEPIECE_IDS.get(name, -1) if is_sentencepiece else -1
    index = metadata.integer(f"tokenizer.ggml.{name}_token_id", default=usual)
    return index if index >= 0 and (index < len(tokens) or not tokens) else None


def end_tokens(tokens: list[str]) -> dict[str, int]:
    """Those that end an answer by their text alone."""
    ends = {token: index for index, token in enumerate(tokens) if token in _ENDS}
    if ends.keys() & {"<|call|>", "<|calls|>"} and ends.keys() & {"<|return|>", "<|flush|>"}:
        ends.pop("<|end|>", None)  # in gpt-oss it ends the reasoning, and the answer follows
    if "<|tool_response>" in ends:
        ends.pop("</s>", None)
    return ends


def generation_settings(metadata: Settings) -> dict[str, Any]:
    tokens = array(metadata, "tokens", str)
    named = [special_id(metadata, name, tokens) for name in ("eos", "eot", "eom")]
    for name, texts in _FILE_MARKS.items():
        by_text = next((tokens.index(text) for text in texts if text in tokens), None)
        named.append(by_text if (index := special_id(metadata, name, tokens)) is None else index)
    ends = [index for index in (*named, *end_tokens(tokens).values()) if index is not None]
    settings = {
        "bos_token_id": special_id(metadata, "bos", tokens),
        "eos_token_id": list(dict.fromkeys(ends)) or None,
    }
    if suppressed := [i for i in array(metadata, "suppress_tokens", int) if 0 <= i < len(tokens)]:
        settings["suppress_tokens"] = suppressed
    return settings
