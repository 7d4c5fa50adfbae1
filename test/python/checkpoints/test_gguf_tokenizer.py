"""A GGUF file's text becomes llama.cpp's token ids, and its answers end where llama.cpp's do."""

import itertools
import random
import re

import gguf
import gguf_writer
import llama_oracle
import pytest
import tiny_models
import torch
from tokenizers.pre_tokenizers import ByteLevel

import woqgemm
from woqgemm.checkpoints.gguf.file import read_header
from woqgemm.checkpoints.gguf.splits import SPLITTINGS
from woqgemm.checkpoints.source import Source
from woqgemm.checkpoints.tokenizer import load_tokenizer
from woqgemm.cli.main import main

NORMAL, CONTROL = gguf.TokenType.NORMAL.value, gguf.TokenType.CONTROL.value
BYTES = sorted(ByteLevel.alphabet())
PIECES = [
    *("the", "The", "HTTP", "camelCase", "x", "I", "'s", "'S", "'LL", "'re", "'", "’s", "_id"),
    *("1", "22", "333", "1234567", "3.14", "٣٤", "²", "½", "０１"),
    *"   \t\n\u00a0\u3000",
    *("  ", "     ", " " * 21, "\n\n", "\r\n", " \n"),
    *".,/(|`$<#-…。，€",
    *("!?", "...", "//", "+="),
    *"éÉЖカ🙂\u200d",
    *("e\u0301", "Ärger", "ßΩж", "你好", "かな", "한글", "नमस्ते", "עב"),
]
GEMMA_PIECES = ["<bos>", "<|turn>", "<turn|>", "<|channel>", "<table>", "\n" * 20, "\t" * 9, "▁"]


def texts(count, more=()):
    rng = random.Random(0)
    drawn = ("".join(rng.choices([*PIECES, *more], k=rng.randint(1, 12))) for _ in range(count))
    return ["", *drawn]


def write_vocabulary(path, words=(), merges=("a b",), controls=(), **keys):
    tokens = list(dict.fromkeys([*controls, *BYTES, *(m.replace(" ", "") for m in merges), *words]))
    values = {
        "model": "gpt2",
        "tokens": tokens,
        "merges": list(merges),
        "token_type": [CONTROL if token in controls else NORMAL for token in tokens],
    }
    template = {"tokenizer.chat_template": keys.pop("chat_template", None)}
    values = {f"tokenizer.ggml.{key}": value for key, value in (values | keys).items()}
    gguf_writer.finish(gguf.GGUFWriter(path, "llama"), values | template)
    return path


def load(path):
    return load_tokenizer(Source(path), None)


def pieces(tokenizer, ids):
    return tokenizer.convert_ids_to_tokens(ids)


@pytest.mark.parametrize("flag", [None, True, False])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<|begin_of_text|>"])
def test_llama3_gets_one_bos(tmp_path, flag, start):
    path = write_vocabulary(
        tmp_path / "m.gguf",
        controls=["<|begin_of_text|>"],
        pre="llama-bpe",
        bos_token_id=0,
        add_bos_token=flag,
        chat_template=start + "{{ messages[0].content }}",
    )
    tokenizer, bos = load(path), ["<|begin_of_text|>"]
    assert pieces(tokenizer, tokenizer("ab").input_ids) == bos * (flag is not False) + ["ab"]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}])["input_ids"]
    assert pieces(tokenizer, chat) == bos * (flag is not False or start != "") + ["ab"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("llama-bpe", "abc 1234", "abc Ġ 123 4"),  # no merge makes abc
        ("dbrx", "abc 1234", "ab c Ġ 123 4"),
        ("qwen2", "abc 1234", "ab c Ġ 1 2 3 4"),
        ("smollm", "abc 1234", "ab c Ġ 1 2 3 4"),
        ("gpt-2", "aB 1234", "aB Ġ 1234"),
        ("gpt-4o", "aB 1234", "a B Ġ 123 4"),
        (None, "aB 1234", "aB Ġ 123 4"),
    ],
)
def test_text_is_cut_as_the_file_names(tmp_path, name, text, expected):
    merges = ["a b", "a B", "1 2", "12 3", "123 4"]
    tokenizer = load(
        write_vocabulary(tmp_path / "m.gguf", ["abc"], merges, pre=name, bos_token_id=0)
    )
    ids = tokenizer(text, add_special_tokens=False).input_ids
    assert pieces(tokenizer, ids) == expected.split()
    assert tokenizer.decode(ids) == text


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(tmp_path):
    scores = {"<unk>": 0, "<s>": 0, "</s>": 0, "<0x21>": 0, "▁": -9, "a": -9, "b": -9}
    scores |= {"▁a": -2, "ab": -1}
    path = write_vocabulary(
        tmp_path / "m.gguf",
        model="llama",
        tokens=list(scores),
        scores=[float(score) for score in scores.values()],
        token_type=[2, 3, 3, 6, 1, 1, 1, 1, 1],
    )
    tokenizer = load(path)
    ids = tokenizer("ab!</s>a").input_ids
    assert pieces(tokenizer, ids) == ["<s>", "▁", "ab", "<0x21>", "</s>", "▁a"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab! a"


@pytest.mark.parametrize("flag", [True, False])
def test_gemma4_merges_across_spaces_but_not_lines_and_always_starts_with_bos(tmp_path, flag):
    tokens = ["<bos>", "<0x21>", "▁", "a", "\n", "a▁", "a▁a", "a\n", "\n\n"]
    path = write_vocabulary(
        tmp_path / "m.gguf",
        merges=["a \n", "a ▁", "a▁ a", "\n \n"],
        model="gemma4",
        tokens=tokens,
        token_type=[3, 6] + [1] * 7,
        bos_token_id=0,
        add_bos_token=flag,
    )
    tokenizer = load(path)
    ids = tokenizer("a a! a\n\n").input_ids
    assert pieces(tokenizer, ids) == ["<bos>", "a▁a", "<0x21>", "▁", "a", "\n\n"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "a a! a\n\n"


def test_another_models_tokenizer_beside_it_is_not_used(tmp_path):
    tiny_models.save_tokenizer(tmp_path, chat_template="w3")
    tokenizer = load(write_vocabulary(tmp_path / "m.gguf"))
    assert pieces(tokenizer, tokenizer("abc").input_ids) == ["ab", "c"]
    assert tokenizer.chat_template is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "whitespace"}, "tokenizer.ggml.pre 'whitespace' is not supported"),
        ({"model": "rwkv"}, "tokenizer.ggml.model 'rwkv' is not supported"),
        ({"tokens": ["a", "a"]}, "a token twice"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens .* of the wrong type"),
        ({"token_type": [1]}, "token_type has 1 values for 257 tokens"),
        ({"add_bos_token": True, "bos_token_id": 999}, "bos_token_id is missing"),
    ],
)
def test_a_vocabulary_that_cannot_be_followed_is_refused(tmp_path, keys, message):
    with pytest.raises(ValueError, match=f"m.gguf: .*{message}"):
        load(write_vocabulary(tmp_path / "m.gguf", **keys))


def write_model(path, controls, **keys):
    tokens = [f"t{index}" for index in range(tiny_models.VOCAB)]
    for index, token in controls.items():
        tokens[index] = token
    types = [CONTROL if index in controls else NORMAL for index in range(len(tokens))]
    keys = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"tokens": tokens}).items()}
    keys["tokenizer.ggml.token_type"] = types
    gguf_writer.write(path, tiny_models.build(), "Q8_0", keys=keys)
    return woqgemm.from_pretrained(path)


def answer(model):
    return model.generate(torch.tensor([[5, 6]]), max_new_tokens=4)[0, 2:].tolist()


@pytest.mark.parametrize(
    ("token", "stops"), [("<|im_end|>", True), ("<|eot_id|>", True), ("<|im_start|>", False)]
)
def test_an_answer_ends_at_the_end_of_a_turn(tmp_path, token, stops):
    whole = answer(write_model(tmp_path / "a.gguf", {}))
    assert len(whole) == 4 and whole[0] != whole[1]
    found = answer(write_model(tmp_path / "b.gguf", {whole[1]: token}))
    assert found == (whole[:2] if stops else whole)


@pytest.mark.parametrize("options", [[], ["--raw"]])
def test_the_command_adds_one_bos_and_stops_at_the_end_of_a_turn(tmp_path, capsys, options):
    path, tokens = tmp_path / "m.gguf", [chr(33 + index) for index in range(tiny_models.VOCAB)]
    keys = {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.bos_token_id": 1}
    keys["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}"
    gguf_writer.write(path, tiny_models.build(), "Q8_0", keys=keys)
    whole = woqgemm.from_pretrained(path).generate(torch.tensor([[1, 5, 6]]), max_new_tokens=4)
    first, second = whole[0, 3:5].tolist()
    tokens[second] = "<|eot_id|>"
    keys["tokenizer.ggml.tokens"] = tokens
    gguf_writer.write(tmp_path / "turn.gguf", tiny_models.build(), "Q8_0", keys=keys)
    assert main(["generate", str(tmp_path / "turn.gguf"), "-p", "&'", "-n", "4", *options]) == 0
    out, err = capsys.readouterr()
    assert out == tokens[first] + "\n"
    assert "prompt: 3 tokens" in err and "answer: 2 tokens" in err


def test_gpt_oss_goes_on_after_its_reasoning(tmp_path):
    model = write_model(tmp_path / "m.gguf", {10: "<|end|>", 11: "<|return|>", 12: "<|call|>"})
    assert model.generation_config.eos_token_id == [2, 11, 12]


def assert_is_llama_cpps(path, cases):
    found = load(path)(cases).input_ids
    expected = llama_oracle.tokenize(path, cases)
    wrong = [text for text, a, b in zip(cases, found, expected, strict=True) if a != b]
    assert sorted(wrong, key=len)[:5] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLITTINGS)
def test_each_named_splitting_is_llama_cpps(tmp_path, name):
    """Any two neighbouring bytes can merge here, so a cut in the wrong place shows."""
    first_of_its_family = next(other for other, s in SPLITTINGS.items() if s is SPLITTINGS[name])
    cases = texts(1500 if name == first_of_its_family else 100)
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    spelled = [word for text in cases for word, _ in spell(text)]
    merges = sorted({f"{a} {b}" for word in spelled for a, b in itertools.pairwise(word)})
    for seed in (0, 1):
        random.Random(seed).shuffle(merges)
        path = write_vocabulary(
            tmp_path / f"{seed}.gguf", ["HTTP", "333"], merges, ["<s>"], pre=name, bos_token_id=0
        )
        assert_is_llama_cpps(path, cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("aquila", "baichuan", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2"),
        *("gpt-neox", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact"),
        *("starcoder", "gemma-4"),
    ],
)
def test_real_vocabularies_give_llama_cpps_ids(name):
    llama_oracle.require()
    path = llama_oracle.VOCABULARIES / f"ggml-vocab-{name}.gguf"
    specials = ["<s>", "</s>", "<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|user|>", "<|end|>"]
    cases = texts(1000, specials + GEMMA_PIECES * (name == "gemma-4"))
    cases += [f"a{space * count}b" for space in "\n\t " for count in range(70)]
    if name == "phi-3":  # its special tokens take the spaces after them, in llama.cpp only ASCII's
        cases = [text for text in cases if not re.search(r">\s*[\u00a0\u3000]", text)]
    assert_is_llama_cpps(path, cases)


@pytest.mark.slow
def test_a_vocabulary_like_gemma_3s_gives_llama_cpps_ids(tmp_path):
    """Gemma 4's tokens as SentencePiece's, with runs of white space as tokens of their own."""
    llama_oracle.require()
    metadata = read_header(llama_oracle.VOCABULARIES / "ggml-vocab-gemma-4.gguf")[0]
    tokens, types = (metadata[f"tokenizer.ggml.{key}"].read() for key in ("tokens", "token_type"))
    for index, token in enumerate(tokens):
        if re.fullmatch("▁▁+|\n+|\t+", token):
            tokens[index], types[index] = token.replace("▁", " "), gguf.TokenType.USER_DEFINED.value
    path = write_vocabulary(
        tmp_path / "m.gguf",
        model="llama",
        tokens=tokens,
        token_type=types,
        scores=[-float(index) for index in range(len(tokens))],
        add_space_prefix=False,
        bos_token_id=2,
        eos_token_id=1,
        unknown_token_id=3,
    )
    cases = texts(1000, GEMMA_PIECES)
    assert_is_llama_cpps(path, cases)
    tokenizer, plain = load(path), [text for text in cases if not re.search("[<▁]", text)]
    assert tokenizer.batch_decode(tokenizer(plain).input_ids, skip_special_tokens=True) == plain
