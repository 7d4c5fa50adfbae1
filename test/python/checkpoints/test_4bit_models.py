"""`format="4bit"` gives one model, whichever way it is asked for."""

import pytest
import tiny_models
import torch
from tiny_models import VOCAB, logits, weights_of
from transformers import AutoModelForCausalLM

import woqgemm
from woqgemm.cli.main import main

IDS = torch.arange(3, 43)
TEXT = " ".join(f"w{token}" for token in IDS.tolist())


def save(folder, kind="llama", **changes):
    model = tiny_models.save(folder, kind, **changes)
    tiny_models.save_tokenizer(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "text"), [("llama", None), ("llama", TEXT), ("gpt2", TEXT), ("mixtral", TEXT)]
)
def test_every_way_gives_the_same_bits(tmp_path, kind, text):
    folder, out = tmp_path / "float", tmp_path / "out"
    original = save(folder, kind, tie_word_embeddings=True)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig")
    flags = ["--calibration", str(tmp_path / "text.txt")] if text else []
    assert main(["quantize", str(folder), str(out), "--format", "4bit", *flags]) == 0
    config = woqgemm.WoqConfig("4bit", calibration=text)
    expected = logits(woqgemm.quantize_model(original, "4bit", calibration=text and IDS))
    for model in (
        woqgemm.from_pretrained(out),
        woqgemm.from_pretrained(out, "4bit"),
        woqgemm.from_pretrained(folder, "4bit", calibration=text),
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=config),
        woqgemm.quantize_model(
            AutoModelForCausalLM.from_pretrained(folder), "4bit", calibration=text
        ),
    ):
        assert torch.equal(logits(model), expected)
        assert model.get_input_embeddings().weight is model.lm_head.weight
        assert "w42" not in repr(model.config)


def test_each_layer_gets_its_format_and_its_calibration(tmp_path):
    save(tmp_path)
    plain = woqgemm.from_pretrained(tmp_path, "4bit")
    attention = plain.model.layers[1].self_attn
    formats = [layer.format for layer in (attention.q_proj, attention.v_proj, plain.lm_head)]
    assert formats == ["q4_k", "q6_k", "q5_k"]
    calibrated = weights_of(woqgemm.from_pretrained(tmp_path, "4bit", calibration=TEXT))
    assert not any(torch.equal(calibrated[name], w) for name, w in weights_of(plain).items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 32}, "chooses groups"),
        ({"symmetric": False}, "chooses groups"),
        ({"format": "int4", "calibration": TEXT}, "calibration is only for '4bit'"),
        ({"calibration": " "}, "no tokens"),
        ({"calibration": IDS.float()}, "token ids are int64"),
        ({"calibration": torch.tensor([5, VOCAB])}, f"token id {VOCAB}"),
    ],
)
def test_options_that_make_no_sense_are_refused(tmp_path, options, message):
    save(tmp_path)
    with pytest.raises(ValueError, match=message):
        woqgemm.from_pretrained(tmp_path, **{"format": "4bit"} | options)


def test_a_text_needs_a_tokenizer_and_a_transformers_model(tmp_path):
    with pytest.raises(ValueError, match="give token ids"):
        woqgemm.quantize_model(tiny_models.save(tmp_path), "4bit", calibration=TEXT)
    with pytest.raises(FileNotFoundError, match="no tokenizer"):
        woqgemm.from_pretrained(tmp_path, "4bit", calibration=TEXT)
    with pytest.raises(ValueError, match="needs a transformers model"):
        woqgemm.quantize_model(torch.nn.Linear(32, 32), "4bit", calibration=IDS)


def test_a_calibration_file_that_is_no_text_is_named(tmp_path, capsys):
    (file := tmp_path / "text.txt").write_bytes(b"\xff\xfe\x00")
    command = ["quantize", str(tmp_path), "out", "--format", "4bit", "--calibration", str(file)]
    assert main(command) == 2
    assert f"{file}: 'utf-8' codec" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_calibration_text_full_of_nuls_is_refused(tmp_path, capsys, encoding):
    tiny_models.save(tmp_path)
    (file := tmp_path / "text.txt").write_text(TEXT, encoding=encoding)
    options = ["--format", "4bit", "--calibration", str(file)]
    assert main(["quantize", str(tmp_path), str(tmp_path / "out"), *options]) == 2
    assert "NUL characters" in capsys.readouterr().err
    with pytest.raises(ValueError, match="NUL characters"):
        woqgemm.WoqConfig("4bit", calibration=file.read_text(encoding="latin-1"))


def test_a_calibration_text_in_utf_16_with_its_mark_reads_as_utf_8_does(tmp_path):
    tiny_models.save(tmp_path)
    tiny_models.save_tokenizer(tmp_path)
    for encoding in ("utf-8", "utf-16"):
        (file := tmp_path / "text.txt").write_text(TEXT, encoding=encoding)
        options = ["--format", "4bit", "--calibration", str(file)]
        assert main(["quantize", str(tmp_path), str(tmp_path / encoding), *options]) == 0
    assert len({path.read_bytes() for path in tmp_path.glob("utf-*/model.safetensors")}) == 1
