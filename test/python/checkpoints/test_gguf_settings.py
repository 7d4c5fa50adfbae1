"""What a GGUF file says about sampling and about where an answer ends, against llama.cpp itself."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import gguf_writer
import llama_oracle
import numpy
import pytest
import tiny_models
import torch
import transformers

import woqgemm
from woqgemm.checkpoints.gguf.file import read_header
from woqgemm.checkpoints.gguf.names import model_file
from woqgemm.checkpoints.gguf.vocabulary import generation_settings
from woqgemm.checkpoints.settings import Settings
from woqgemm.cli.main import main
from woqgemm.serving.llama_samplers import with_llama_samplers
from woqgemm.serving.reader import prepare

SIZE = tiny_models.VOCAB


def write(path, **sampling):
    keys = {f"general.sampling.{name}": value for name, value in sampling.items()}
    gguf_writer.write(path, tiny_models.build(), "Q8_0", keys=keys)
    return woqgemm.from_pretrained(path, precision="exact")


def llama(name, result, *arguments):
    function = llama_oracle._library()[f"llama_{name}"]
    function.restype = result
    return function(*arguments)


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def apply(samplers, logits):
    """The scores that llama.cpp's samplers leave, and the token that they have chosen."""
    data = numpy.zeros(SIZE, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    data["id"], data["logit"] = range(SIZE), logits
    found = Candidates(data.ctypes.data, SIZE, -1, False)
    for sampler in samplers:
        llama("sampler_apply", None, sampler, ctypes.byref(found))
    left = data[(found.data - data.ctypes.data) // data.itemsize :][: found.size]
    scores = torch.full((SIZE,), -torch.inf)
    scores[left["id"].tolist()] = torch.tensor(left["logit"].tolist())
    return scores, int(left["id"][max(found.selected, 0)])


ONE, SEED, F = c_size_t(1), c_uint32(1), c_float
CHAINS = {
    "order": (
        {"sequence": "min-p;top_k;temp", "temp": 2.5, "top_k": 9, "top_p": 0.1, "min_p": 0.125},
        [("min_p", F(0.125), ONE), ("top_k", 9), ("temp", F(2.5))],
    ),
    "xtc": (
        {"xtc_probability": 1.0, "xtc_threshold": 0.08, "top_k": 0},
        [("xtc", F(1), F(0.08), ONE, SEED)],
    ),
    "penalty": (
        {"penalty_repeat": 1.5, "penalty_last_n": 3},
        [("penalties", SIZE, 3, F(1.5), F(0), F(0))],
    ),
    "mirostat": (
        {"mirostat": 1, "mirostat_tau": 2.0, "mirostat_eta": 0.25, "top_k": 2},
        [("mirostat", SIZE, SEED, F(2), F(0.25), 100)],
    ),
    "mirostat 2": (
        {"mirostat": 2, "mirostat_tau": 2.0, "temp": 0.5},
        [("temp", F(0.5)), ("mirostat_v2", SEED, F(2), F(0.1))],
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_files_samplers_leave_the_scores_that_llama_cpps_do(tmp_path, name):
    keys, chain = CHAINS[name]
    theirs = [c_void_p(llama(f"sampler_init_{kind}", c_void_p, *rest)) for kind, *rest in chain]
    prepared = prepare(write(tmp_path / "m.gguf", **keys), tokens := [5], 30)
    ours = with_llama_samplers(list(prepared.processors), prepared.config, torch.Generator())
    for logits in torch.randn(30, SIZE) * 2:
        for sampler in theirs:
            llama("sampler_accept", None, sampler, tokens[-1])
        expected, chosen = apply(theirs, logits)
        found = logits[None]
        for processor in ours:
            found = processor(torch.tensor([tokens]), found)
        torch.testing.assert_close(found[0], expected)
        tokens.append(chosen if "mirostat" in name else int(logits.argmax()))
    for sampler in theirs:
        llama("sampler_free", None, sampler)


def test_a_files_sampling_holds_in_the_commands_and_in_a_saved_copy(tmp_path, capsys):
    model = write(path := tmp_path / "m.gguf", temp=0.6, top_k=20, top_p=0.95, penalty_repeat=1.1)
    expected = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    expected["repetition_penalty"] = 1.1
    assert main(["quantize", str(path), str(tmp_path / "saved")]) == 0
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "saved")
    for config in (model.generation_config, saved):
        assert config.to_dict().items() >= expected.items()
    capsys.readouterr()
    answers = set()
    for seed in "112":
        main(["generate", str(path), "-p", "abc", "-n", "20", "--seed", seed])
        answers.add(capsys.readouterr().out)
    assert len(answers) == 2
    assert not write(tmp_path / "cold.gguf", temp=0.0, top_k=20).generation_config.do_sample


def test_answers_end_at_the_tokens_where_llama_cpps_do():
    llama_oracle.require()
    paths = sorted(llama_oracle.VOCABULARIES.glob("ggml-vocab-*.gguf"))
    chosen = [p for p in paths if p.stem.endswith(("qwen2", "starcoder", "phi-3"))]
    assert len(chosen) == 3
    for path in chosen:
        with llama_oracle._opened(path, vocabulary_only=True) as model:
            vocabulary = c_void_p(llama("model_get_vocab", c_void_p, c_void_p(model)))
            is_end = llama_oracle._library().llama_vocab_is_eog
            is_end.restype = c_bool
            count = llama("vocab_n_tokens", c_int32, vocabulary)
            expected = [token for token in range(count) if is_end(vocabulary, token)]
        found = generation_settings(Settings("it", read_header(path)[0]))["eos_token_id"]
        assert sorted(found) == expected


def test_tokens_that_part_files_end_an_answer(tmp_path):
    tokens = [f"t{index}" for index in range(SIZE)]
    tokens[10:13] = "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.fim_sep_token_id": 20}
    gguf_writer.write(tmp_path / "m.gguf", tiny_models.build(), "Q8_0", keys=keys)
    ends = woqgemm.from_pretrained(tmp_path / "m.gguf").generation_config.eos_token_id
    assert sorted(ends) == [2, 10, 11, 20]


FILES = ["m-BF16.gguf", "mmproj-F16.gguf", "m.f16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"]
FILES += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (2, 1)] + ["imatrix-Q4_0.gguf"]


def test_a_type_names_one_file():
    found = [model_file("it", FILES, tag) for tag in ("F16", "q4_k_m", "UD-Q4_K_M", "Q8_0")]
    assert found == [FILES[2], FILES[3], FILES[4], FILES[6]]
    for tag in ("Q4_K", "Q4_0"):
        with pytest.raises(FileNotFoundError, match=f"no GGUF file of type {tag}; it has Q8_0/"):
            model_file("it", FILES, tag)


def test_a_folders_model_is_found_beside_its_projector_or_by_its_type(tmp_path):
    write(tmp_path / "m-Q8_0.gguf")
    (tmp_path / "mmproj-F16.gguf").touch()
    assert woqgemm.from_pretrained(tmp_path).lm_head.format == "q8_0"
    gguf_writer.write(tmp_path / "m-Q4_0.gguf", tiny_models.build(), "Q4_0")
    assert woqgemm.from_pretrained(f"{tmp_path}:Q4_0").lm_head.format == "q4_0"
