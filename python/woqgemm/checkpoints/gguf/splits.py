"""How each `tokenizer.ggml.pre` cuts text into words, before any merge.

A file holds only the name. The patterns are those that llama.cpp gives it, which for a few names
differ from the model's own tokenizer.json on the case of letters outside ASCII.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that those before it left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_CLITIC = "'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BREAKS = r"\s*[\r\n]+"
_SPACES = _either(_BREAKS, r"\s+(?!\S)", r"\s+")
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_HAN_AND_HANGUL = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_UP_TO_A_STOP = r" ?[^(\s|.,!?…。，、।۔،)]+"
_THREE_DIGITS = "[0-9]{3}"
_GPT2 = _either("'(?:[stmd]|re|ve|ll)", r" ?\p{L}+", r" ?\p{N}+", _SIGNS, r"\s+(?!\S)")


def _gpt4(
    number: str, word: str = r"\p{L}+", signs: str = _SIGNS + r"[\r\n]*", spaces: str = _SPACES
) -> str:
    return _either(_CLITIC, _LEAD + word, number, signs, spaces)


def _by_case(number: str, clitic: str = "") -> str:
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = (f"{_LEAD}{upper}*{lower}+{clitic}", f"{_LEAD}{upper}+{lower}*{clitic}")
    return _either(*words, number, _SIGNS + r"[\r\n/]*", _SPACES)


def _deepseek3(signs: str, spaces: str) -> tuple[str, ...]:
    words = (r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+")
    return _DIGITS, _HAN_AND_KANA, _either(*words, signs, spaces)


_GPT4O = _by_case(_DIGITS, f"(?:{_CLITIC})?")
_FROM_THE_RIGHT = _DIGITS + r"(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_HALVING_SPACES = _either(
    _BREAKS, *(rf"\s{{{1 << n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)", r"\s"
)
_ONE_BREAK = _either(r"\s*[\r\n]", r"\s+(?!\S)", r"\s+")
# Letters that have a case, as DeepSeek lists them.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}]"

_FAMILIES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, _THREE_DIGITS)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 jina-es "
    "jina-de jina-v1-en roberta-bpe modern-bert": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting(
        (_DIGIT, _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Splitting(
        (_gpt4(_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_gpt4(_DIGITS),)),
    "glm4 glm5": Splitting((_gpt4(_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 "
    "domyn-edge": Splitting((_gpt4(_DIGIT),)),
    "qwen35": Splitting(
        (_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),),
    ),
    "minicpm5": Splitting((_DIGITS, _gpt4(_NUMBER)), whole_words=True),
    "seed-coder": Splitting((_gpt4(_DIGIT, signs=_SIGNS),)),
    "bailingmoe bailingmoe2 llada-moe": Splitting((_gpt4(_DIGIT, spaces=_ONE_BREAK),)),
    "jais-2": Splitting((_gpt4(_DIGITS, spaces=_HALVING_SPACES),)),
    "laguna": Splitting((r"[^\n]+|\n+", _gpt4(_DIGIT))),
    "k2-horizon": Splitting((_gpt4(_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "exaone-moe": Splitting(
        (_gpt4(_DIGIT, r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*", _SIGNS + r"[\r\n/]?", _ONE_BREAK),),
    ),
    "ufakzeka": Splitting((_either(_LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*", _SPACES),)),
    "tekken pixtral nemotron-3.5-embed": Splitting(
        (_by_case(_DIGIT),), whole_words=True, adds_bos=True
    ),
    "tekken-num3": Splitting((_by_case(_FROM_THE_RIGHT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": Splitting((_GPT4O,), whole_words=True),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            r"\s?[!-/:-~！-／：-～‘-‟、。]+",
            r"\s+\z",
            _HAN_AND_HANGUL,
            _NUMBER,
        )
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitting(
        _deepseek3(r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES)
    ),
    "spark2_5": Splitting((*_deepseek3(r" ?[\p{P}\p{S}]+", r"[\r\n]|\s+(?!\S)|\s+"), _DIGIT)),
    "poro-chat bloom gpt3-finnish": Splitting((_UP_TO_A_STOP,)),
    "viking": Splitting((_UP_TO_A_STOP, _DIGIT)),
    "superbpe": Splitting((_NUMBER, "(?=(?:[0-9]{3})+(?![0-9]))")),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
