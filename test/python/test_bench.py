"""The harness on tiny shapes: what it checks and reports, never how fast anything is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from woqgemm.bench import activations, field, ours, results
from woqgemm.bench.contender import Rotation
from woqgemm.bench.peers import ggml, onnxruntime, openvino
from woqgemm.cli.main import main
from woqgemm.codegen.engines import ENGINES
from woqgemm.codegen.formats import FORMATS
from woqgemm.core.names import DEFAULT_GROUP_SIZES
from woqgemm.measuring import limits, timing
from woqgemm.measuring.layer import Reference, random_layer, random_x
from woqgemm.measuring.limits import copy_count
from woqgemm.measuring.timing import Unavailable

QUICK = ["--budget", "0", "--min-rounds", "1", "--cold-mib", "0.02", "--threads", "1"]
IN_PROCESS_PEERS = {"aten", "dense-bf16", "dense-fp32", "onnxruntime", "openvino"}
if "vnni" in Path("/proc/cpuinfo").read_text():  # without it, OpenVINO never rounds x
    IN_PROCESS_PEERS.add("openvino-int8")
BLOCK_FORMATS = [name for name, row in FORMATS.items() if row.block]
RUNNABLE = [name for name in FORMATS if any(engine.takes(name) for engine in ENGINES)]
BUILT_PEERS = Path(os.environ.get("WOQGEMM_PEERS_DIR", Path(__file__).parents[2] / ".deps/peers"))


def bench(tmp_path, *arguments, status=0):
    path = tmp_path / "report.json"
    argv = ["bench", *QUICK, "--peers-dir", str(tmp_path), "--json", str(path), *arguments]
    assert main(argv) == status
    return results.load(path)


def test_every_variant_and_format_is_checked_and_timed(tmp_path, capsys):
    threads = torch.get_num_threads()
    report = bench(
        tmp_path,
        *("33x161", "-m", "3", "--format", ",".join(RUNNABLE), "--dtype", "fp32"),
        *("--precision", "auto,int8", "--layout", "packed,kn", "--peers", "none"),
    )
    assert [case.group_size for case in report.cases] == [DEFAULT_GROUP_SIZES[f] for f in RUNNABLE]
    for case in report.cases:
        errors = {result.name: result.error for result in case.results}
        assert list(errors) == ["woqgemm", "woqgemm/int8", "woqgemm/kn", "woqgemm/int8/kn"]
        assert errors["woqgemm"] < 1e-5 and errors["woqgemm/kn"] < 1e-5
        assert bool(case.limit(case.results[0])) == limits.PROBES_PATH.exists()
    assert len(report.packing) == len(RUNNABLE) and len(report.call_overhead) == 3
    assert "against woqgemm" in capsys.readouterr().out
    assert torch.get_num_threads() == threads


def test_peers_multiply_the_same_weight_and_missing_ones_are_named(tmp_path, capsys):
    peers = "aten,dense,ggml,onednn,onnxruntime,openvino"
    report = bench(tmp_path, "21x301", "-m", "2", "--format", "int8,int4,nf4", "--peers", peers)
    assert set(report.missing) >= {"ggml", "onednn"}
    assert "MISSING ggml" in capsys.readouterr().out
    for case in report.cases[:2]:
        names = {result.name for result in case.results}
        assert names == {"woqgemm", *IN_PROCESS_PEERS}
    assert set(report.cases[2].absent) >= {"aten", "onnxruntime"}


def test_peers_apply_the_same_zeros(tmp_path):
    options = ["--format", "int8,int4", "--group-size", "32", "--zeros", "--layout", "packed,kn"]
    peers = ["--peers", "aten,dense,onnxruntime,openvino"]
    int8, int4 = bench(tmp_path, "21x301", "-m", "2", *options, *peers).cases
    assert int4.kind == "int4 group 32 with zeros, bf16 x"
    assert {r.name for r in int4.results if r.role == "peer"} == IN_PROCESS_PEERS
    assert {r.name for r in int8.results if r.role == "peer"} == IN_PROCESS_PEERS - {"aten"}


@pytest.mark.skipif(not (BUILT_PEERS / "libwoq_peer_onednn.so").exists(), reason="`make peers`")
def test_the_built_peers_are_right_and_the_ceiling_is_no_peer(tmp_path):
    """In a process of its own, which can still choose its C++ library."""
    command = [sys.executable, "-m", "woqgemm", "bench", "61x480", "-m", "4", *QUICK]
    command += ["--peers", "ggml,onednn", "--peers-dir", BUILT_PEERS]
    command += [
        "--format",
        ",".join(["int8", "int4", *(f for f in BLOCK_FORMATS if f in RUNNABLE)]),
    ]
    subprocess.run([*command, "--json", tmp_path / "report.json"], check=True)
    int8, *others = results.load(tmp_path / "report.json").cases
    roles = {result.name: result.role for result in int8.results}
    assert (roles["ggml"], roles["onednn-int8"]) == ("peer", "ceiling")
    kernels = {r.kernel for case in others for r in case.results if r.name == "ggml-plain"}
    assert {"q4_0 in CPU", "q4_K in CPU"} <= kernels
    assert all("ggml" not in case.absent and "onednn-int8" in case.absent for case in others)


def test_each_yardstick_changes_one_thing(tmp_path, monkeypatch):
    calls, real = set(), ours.woq_linear

    def spy(x, weight, precision):
        calls.add((weight.format, x.dtype, precision))
        return real(x, weight, precision=precision)

    monkeypatch.setattr(ours, "woq_linear", spy)
    options = ["--format", "nf4", "--dtype", "fp16", "--precision", "auto,bf16", "--x", "heavy"]
    few, many = bench(tmp_path, "16x128", "-m", "1,64", *options, "--peers", "none").cases
    found = [{r.name: list(c.yardsticks(r)) for r in c.results if r.ours} for c in (few, many)]
    assert found[0] == {"woqgemm/heavy": ["exact"], "woqgemm/bf16/heavy": ["bf16 x"]}
    assert found[1] == {name: ["per-row int8", *others] for name, others in found[0].items()}
    own = {(format, torch.float16, p) for format in ("nf4", "int8") for p in ("auto", "bf16")}
    assert calls == own | {("nf4", torch.float16, "exact"), ("nf4", torch.bfloat16, "auto")}


def test_a_peer_that_fell_far_behind_is_spared_long_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "SLOW_FACTOR", 0.0)
    monkeypatch.setattr(field, "_PEER_WAIT_SECONDS", 0.0)
    report = bench(tmp_path, "16x64", "-m", "8,64,65", "--peers", "aten", "--min-rounds", "3")
    assert [list(case.absent) for case in report.cases] == [[], [], ["aten"]]


def test_openvino_is_refused_where_it_would_decompress_ahead_of_time(monkeypatch):
    real = openvino._weight
    monkeypatch.setattr(openvino, "_weight", lambda *args: openvino.op.abs(real(*args)))
    peer = openvino.load(None)[1]["openvino"](random_layer("int4", 32, 16, 64), 0)
    with pytest.raises(Unavailable, match="did not keep the weight compressed"):
        peer.bind(random_x(2, 64, torch.float32), 1)


def test_no_peer_loads_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit(7)")

    def status(code):
        return subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode

    assert status("import openvino") == 7
    assert status("from woqgemm.bench.peers import openvino; openvino.load(None)") == 0
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize("spoil", [lambda y: y * 1.05, lambda y: y * float("nan")])
def test_a_wrong_result_fails_the_run_and_gets_no_time(tmp_path, monkeypatch, capsys, spoil):
    real = ours.woq_linear
    monkeypatch.setattr(ours, "woq_linear", lambda *args, **options: spoil(real(*args, **options)))
    (case,) = bench(tmp_path, "16x64", "-m", "1", "--peers", "none", status=1).cases
    assert list(case.wrong) == ["woqgemm"] and not case.results
    assert "WRONG woqgemm" in capsys.readouterr().out


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_has_the_values_of_its_weight_also_when_padded(format):
    layer = random_layer(
        format, DEFAULT_GROUP_SIZES[format], 5, 301, zeros=FORMATS[format].takes_zeros
    )
    values = layer.values(slice(None), torch.float32)
    assert values.std() > 0
    torch.testing.assert_close(values, layer.weight().dequantize(), rtol=1e-6, atol=1e-8)
    assert torch.equal(layer.padded(8, 256).values(slice(5), torch.float32)[:, :301], values)


def test_the_reference_sees_the_last_row_and_column():
    layer, x = random_layer("int4", 32, 500, 64), random_x(40, 64, torch.float32)
    y = x @ layer.values(slice(None), torch.float32).T
    assert Reference(layer).error(x, y) < 1e-6
    y[-1, -1] += y.abs().max()
    assert Reference(layer).error(x, y) > 1e-2


def test_copies_are_used_in_turn_across_calls():
    used = []
    rotation = Rotation(range(3))
    rotation.call(used.append, "first").run(2)
    rotation.call(used.append, "second").run(3)
    assert used == [0, 1, 2, 0, 1]
    assert [copy_count(30, cold) for cold in (0, 60, 61)] == [1, 2, 3]


@pytest.mark.parametrize("peer", [onnxruntime, openvino])
def test_a_run_that_covers_part_of_a_graph_is_right(peer):
    layer, x = random_layer("int4", 32, 512, 1024), random_x(512, 1024, torch.float32)
    *_, make = peer.load(None)[1].values()
    call = make(layer, 4 * layer.nbytes).bind(x, 1)
    for _ in range(2):
        assert call.run(1) == 2
        assert Reference(layer).error(x, call.result()) < 0.03


@pytest.mark.parametrize(("format", "zeros"), [*ggml._TYPES, *((f, False) for f in BLOCK_FORMATS)])
def test_ggml_gets_blocks_that_hold_the_layer(format, zeros):
    import gguf

    layer = random_layer(format, DEFAULT_GROUP_SIZES[format], 8, 512, zeros=zeros)
    data = layer.codes if layer.row.block else ggml.blocks(layer).view(8, -1)
    kind = gguf.GGMLQuantizationType[ggml._type_name(layer).upper()]
    decoded = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
    if layer.row.block and layer.row.takes_scales:
        decoded *= layer.scales
    assert decoded.std() > 0
    assert torch.equal(decoded, layer.values(slice(None), torch.float32))


def test_tiling_keeps_captured_blocks_whole():
    captured = torch.arange(2 * 3 * 300.0).view(2, 3, 300)
    x = activations.tile(captured, 4, 640, torch.float32)
    assert x.shape == (4, 640)
    assert (x.view(-1, 128).diff() == 1).all()


@pytest.mark.skipif(not limits.PROBES_PATH.exists(), reason="built without Xbyak")
def test_probes_count_their_work():
    probes = limits.Probes(16 << 20)
    assert probes.peak("portable fp32", 1).run(3) == 3 * 2 * 4 * 24 * 4096
    assert probes.peak("portable int16", 2).run(1) == 2 * 2 * 8 * 24 * 4096
    assert probes.peak("portable bf16", 1) is None
    assert probes.read(1).run(1) >= 0.99 * (16 << 20)


def test_without_probes_the_limits_are_named_as_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROBES_PATH", tmp_path / "none.so")
    with pytest.raises(Unavailable, match="Xbyak"):
        limits.Probes(0)
    report = bench(tmp_path, "16x64", "-m", "1", "--peers", "none")
    assert "the machine's limits" in report.missing and report.cases[0].results


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["4096"], "neither NxK"),
        (["0x16"], "neither NxK"),
        (["-m", "8-1"], "nor a range"),
        (["--threads", "0"], "neither a count"),
        (["--peers", "mkl"], "not one of"),
        (["--group-size", "24"], "multiple of 16"),
        (["--budget", "nan"], "finite"),
        (["--min-rounds", "0"], "1 or more"),
        (["--format", "mxfp4", "--group-size", "64"], "groups of 32"),
        (["--format", "nf4", "--zeros"], "no zero points"),
        (["--compare", "no-such-file.json"], "no-such-file.json"),
        (["--json", "."], "is a folder"),
        (["9999999x9999999"], "memory"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message, capsys):
    try:
        status = main(["bench", *arguments])
    except SystemExit as error:
        status = error.code
    assert status == 2
    assert message in capsys.readouterr().err


def test_the_microbenchmarks_run():
    program = Path(__file__).parents[2] / "build/benchmarks/woq_microbench"
    if not program.exists():
        pytest.skip("`make test` builds the microbenchmarks")
    options = ["--shapes=17x65", "--m=3", "--format=int4", "--layout=kn", "--cold_mib=1"]
    options += ["--benchmark_min_time=0.001", "--benchmark_format=json"]
    done = subprocess.run([program, *options], capture_output=True, check=True)
    names = [entry["name"].split("/")[0] for entry in json.loads(done.stdout)["benchmarks"]]
    assert names == ["linear", "pack", "memcpy", "call"]
    refused = subprocess.run([program, "--shapes=17"], capture_output=True, text=True)
    assert refused.returncode == 2 and "NxK" in refused.stderr


@pytest.mark.slow
def test_inductor_is_right_from_a_cold_and_from_a_warm_cache(tmp_path):
    command = [sys.executable, "-m", "woqgemm", "bench", "64x128", "-m", "1,16,20", *QUICK]
    command += ["--peers", "inductor", "--json", tmp_path / "report.json"]
    has_int4 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    command += ["--format", "int8,int4" if has_int4 else "int8"]
    for _ in range(2):
        subprocess.run(command, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": tmp_path}, check=True)
        for case in results.load(tmp_path / "report.json").cases:
            assert [result.name for result in case.results] == ["woqgemm", "inductor"]
    assert len(list(tmp_path.glob("woqgemm-bench*/*/*.json"))) == (4 if has_int4 else 2)
