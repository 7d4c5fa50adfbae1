"""`woqgemm tune`, its table, and `woqgemm explain`."""

import json
import os
import random
import re
import subprocess
import sys
import textwrap

import pytest
import torch

import woqgemm
from woqgemm.bench.settings import SHAPE_SETS
from woqgemm.cli.main import main
from woqgemm.measuring import limits
from woqgemm.tuning import native, search
from woqgemm.tuning.problem import MACHINES, Problem
from woqgemm.tuning.table import Table

pytestmark = pytest.mark.usefixtures("restore_threads")

TUNE = ["tune", "96x2048", "-m", "9", "--rounds", "6", "--threads", "2"]


@pytest.fixture(autouse=True)
def table_path(tmp_path, monkeypatch):
    monkeypatch.setenv("WOQGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(limits, "last_cache_bytes", lambda: 1 << 18)
    monkeypatch.setattr(search, "is_ranked", lambda cpu: True)
    return tmp_path / "cache" / "tuning-v1.json"


@pytest.fixture
def challenger_wins(monkeypatch):
    monkeypatch.setattr(search, "beats_noise", lambda speedups: True)


def saved(path, kind="plans"):
    return json.loads(path.read_text())[kind]


def python(source, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_later_process_runs_the_winner_and_passes_over_a_bad_entry(table_path, challenger_wins):
    assert main(TUNE) == 0
    (entry,) = saved(table_path)
    Table(table_path, 1).update("plans", [{**entry, "m": 10, "plan": {**entry["plan"], "nc": 7}}])
    source = """
        import torch, woqgemm
        torch.set_num_threads(2)
        codes = (torch.arange(96) - 48).to(torch.int8)[:, None].expand(96, 2048)
        weight = woqgemm.QuantizedWeight(codes, 1.0).pack()
        for m in (9, 10):
            y = woqgemm.woq_linear(torch.ones(m, 2048, dtype=torch.bfloat16), weight)
            assert (y == 2048.0 * codes[:, 0]).all()
        print(woqgemm.explain(weight, 9))
    """
    process = python(source, WOQGEMM_VERBOSE="1")
    out, err = process.communicate()
    assert process.returncode == 0, err
    warning, nine, ten = (line for line in err.splitlines() if line.startswith("woqgemm:"))
    assert "warning" in warning and "out of range" in warning
    assert "Mc={mc} Nc={nc} Kc={kc}".format(**entry["plan"]) in nine
    assert nine.endswith("tuned") and not ten.endswith("tuned")
    assert "source: tuning table" in out


def test_a_winner_that_wins_no_more_is_dropped(table_path, challenger_wins, monkeypatch):
    assert main(TUNE) == 0
    monkeypatch.setattr(search, "beats_noise", lambda speedups: False)
    assert main([*TUNE, "--dry-run"]) == 0
    assert len(saved(table_path)) == 1
    assert main(TUNE) == 0
    assert saved(table_path) == []


def test_noise_seldom_wins_and_a_real_gain_mostly_does():
    rng = random.Random(0)

    def wins(gain):
        draws = ([gain * rng.lognormvariate(0, 0.08) for _ in range(15)] for _ in range(1000))
        return sum(map(search.beats_noise, draws))

    assert wins(1.0) < 30
    assert wins(1.15) > 950
    assert not search.beats_noise([1.01] * 15)


@pytest.mark.parametrize("which", [0, -1])
def test_one_wrong_value_from_any_candidate_stops_the_run(which, table_path, monkeypatch, capsys):
    problem = Problem("int8", 0, 9, 96, 2048, threads=2)
    faulty, run = native.candidates(problem)["plans"][1:][which], native.run

    def corrupt(problem, plan, weights, x, y, **options):
        run(problem, plan, weights, x, y, **options)
        if plan == faulty:
            y[5, 50] += 10 * y.abs().max()

    monkeypatch.setattr(native, "run", corrupt)
    assert main(TUNE) == 1
    assert "came out wrong" in capsys.readouterr().err
    assert saved(table_path) == []


def test_batch_invariant_candidates_share_one_engine():
    plans = native.candidates(Problem("int4", 128, 9, 96, 2048, batch_invariant=True))["plans"]
    assert len(plans) > 3
    assert len({plan["engine"] for plan in plans}) == 1


def test_a_model_is_tuned_once_for_each_distinct_layer(table_path, challenger_wins, monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, n) for n in (64, 64, 48)))
    model = woqgemm.quantize_model(model, "int4")
    model.dtype = torch.float32
    monkeypatch.setattr("woqgemm.hf.pretrained.from_pretrained", lambda *args, **options: model)
    assert main(["tune", "--model", "any", "-m", "1", "--rounds", "6"]) == 0
    keys = [(e["format"], e["group_size"], e["n"], e["k"]) for e in saved(table_path)]
    assert keys == [("int4", 128, 48, 256), ("int4", 128, 64, 256)]


@pytest.mark.skipif(not limits.PROBES_PATH.exists(), reason="built without Xbyak")
def test_an_unknown_cpu_gets_its_engines_probed(table_path, monkeypatch):
    monkeypatch.setattr(search, "is_ranked", lambda cpu: False)
    assert main(["tune", "16x16", "-m", "1", "--rounds", "6"]) == 0
    peaks = saved(table_path, "peaks")
    assert peaks and all(p["engine"] in native.host()["engines"] and p["mflops"] for p in peaks)


def test_four_writers_lose_nothing_and_readers_see_whole_files(table_path):
    source = """
        import pathlib, sys
        from woqgemm.tuning.table import Table
        for m in range(25):
            assert Table(pathlib.Path(sys.argv[1]), 1).update("plans", [{"n": sys.argv[2], "m": m}])
            pathlib.Path(sys.argv[1]).read_text().index("]\\n}")
    """
    for writer in [python(source, table_path, n) for n in range(4)]:
        assert writer.communicate() == ("", "")
    assert len(saved(table_path)) == 100


@pytest.mark.parametrize(
    "damage", [b'{"version": 1, "pla', b"", b"\xff\x00", b"[]", b'{"version": 1, "plans": [1]}']
)
def test_a_damaged_table_is_set_aside(damage, table_path, capsys):
    table_path.parent.mkdir()
    table_path.write_bytes(damage)
    assert Table(table_path, 1).update("plans", [{"m": 1}])
    assert saved(table_path) == [{"m": 1}]
    assert table_path.with_suffix(".json.damaged").read_bytes() == damage
    assert "warning" in capsys.readouterr().err


def test_a_read_only_table_stays_as_it_is(table_path, capsys):
    table = Table(table_path, 1)
    assert table.update("plans", [{"m": 1}])
    table_path.chmod(0o444)
    assert not table.update("plans", [{"m": 2}])
    assert saved(table_path) == [{"m": 1}]
    assert "read-only" in capsys.readouterr().err


def test_a_table_that_cannot_be_written_is_one_warning(table_path, capsys):
    table_path.parent.write_text("a file in the folder's place stops root too")
    assert main(TUNE) == 0
    out, err = capsys.readouterr()
    assert "not saved" in out
    assert err.count("\n") == 1 and "warning: cannot save" in err


def test_explain_agrees_with_the_library(capsys):
    assert main(["explain", "48x4096", "-m", "16", "--format", "int4"]) == 0
    weight = woqgemm.quantize(torch.ones(48, 4096), "int4").pack()
    assert capsys.readouterr().out == woqgemm.explain(weight, 16)


def test_explain_plans_for_a_machine_in_a_file(tmp_path, capsys):
    path = tmp_path / "machine.json"
    description = {"isa": "avx2", "cores": 8, "domains": 2, "l1_kib": 64}
    path.write_text(json.dumps(description), encoding="utf-8-sig")
    assert main(["explain", "16x16384", "-m", "16", "--machine", str(path), "--simulate"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("engine: avx2 int16\n")
    for part in ("of 64 KiB of L1", "K splits: 16 for", "threads: 8 of 8", "domains: 2 of 2"):
        assert part in out
    assert "modelled, not measured" in out


@pytest.mark.parametrize(
    ("arguments", "machine", "cause"),
    [
        ("explain 12", None, "neither NxK"),
        ("explain 99999999x16", None, "16777216"),
        ("explain 16x64 --group-size 24", None, "multiple of 16"),
        ("explain 16x64 --threads 0", None, "at least 1"),
        ("explain 16x64 --machine vax", None, "xeon-2x56"),
        ("explain 16x64", "{", "not valid JSON"),
        ("explain 16x64", '{"isa": "sse", "cores": 2}', "avx2"),
        ("explain 16x64", '{"isa": "avx2"}', '"cores" is missing'),
        ("explain 16x64", '{"isa": "avx2", "cores": 2, "domains": 3}', "from 1 to 2"),
        ("explain 16x64", '{"isa": "avx2", "cores": 2, "l2": 1}', "l2_kib"),
        ("tune", None, "--model"),
        ("tune 16x64 --rounds 2", None, "from 6"),
        ("tune 16x64 --format mxfp4 --group-size 64", None, "groups of 32"),
    ],
)
def test_bad_input_is_named(arguments, machine, cause, tmp_path, capsys):
    argv = arguments.split()
    if machine:
        (tmp_path / "machine.json").write_text(machine)
        argv += ["--machine", str(tmp_path / "machine.json")]
    assert main(argv) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("format", ["int8", "q4_k"])
def test_explain_agrees_with_itself_on_an_unpacked_weight(format, dtype):
    weight = woqgemm.quantize(torch.randn(64, 256), format)
    for m in range(1, 40):
        text = woqgemm.explain(weight, m, dtype=dtype)
        fused = re.search(r"fused\n  up to (\d+) rows? a tile", text)
        buffered = re.search(r"over (\d+) rows? a tile", text)
        rows = int(re.search(r"Mc=(\d+)", text)[1])
        assert not fused or rows <= int(fused[1]), text
        assert not fused or rows == m or "cut down from" in text, text
        assert not buffered or min(m, rows) > int(buffered[1]), text
        assert ("where they lie" in text) == ("transposing the sums" in text), text
        assert ("where they lie" in text) != ("packed into scratch" in text), text


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("shapes", SHAPE_SETS)
def test_simulated_servers_are_balanced_and_gain_from_the_remap(machine, shapes):
    problems = [Problem("int8", 0, m, s.n, s.k) for s in SHAPE_SETS[shapes] for m in s.ms]
    results = [native.simulate(problem, MACHINES[machine]) for problem in problems]
    assert sum(r["remapped"]["balance"] for r in results) >= 0.9 * len(results)
    ours, plain = (sum(r[w]["domain_bytes"] for r in results) for w in ("remapped", "round_robin"))
    assert ours <= plain
