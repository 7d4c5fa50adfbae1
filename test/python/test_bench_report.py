"""The harness's statistics and outputs, on made-up samples and a made-up clock."""

import json
from pathlib import Path

import pytest

from woqgemm.bench import compare, results, table
from woqgemm.bench.results import Case, Report, Result
from woqgemm.cli.main import main
from woqgemm.measuring import timing

DRIFT = [1.0, 1.3, 0.8, 1.1, 1.0]


def make_case(m=1, seconds=2e-3, machine=1.0, jitter=(1,) * 5):
    """Reading its weight takes 1 ms, and its arithmetic 0.1 ms a row."""
    slow = [d * machine for d in DRIFT]
    case = Case("int8", None, "bf16", 1000, 1000, m, 1, 10**6)
    case.bandwidth = [1e9 / d for d in slow]
    case.peaks = {"avx2 int16": [2e10 / d for d in slow]}
    samples = [seconds * d * j for d, j in zip(slow, jitter, strict=True)]
    case.results = [
        Result("woqgemm", "ours", "avx2 int16", 1e-3, samples, precision="auto"),
        Result("onednn", "peer", "brg_matmul", 2e-3, [3e-3 * m * d for d in slow]),
        Result("aten", "peer", "int8pack_mm", 1e-3, [1e-2 * m * slow[0]], stopped_early=True),
    ]
    return case


def make_report(*cases):
    return Report("a CPU", {"woqgemm": "0"}, cases=list(cases))


def test_drift_cancels_in_shares_and_ratios():
    few, many = make_case(), make_case(m=80, seconds=1e-2)
    assert few.limit(few.results[0]) == ("memory", pytest.approx([0.5] * 5))
    assert many.limit(many.results[0]) == ("peak", pytest.approx([0.8] * 5))
    best = few.best_peer(few.results[0])
    assert best.name == "onednn"
    assert few.results[0].speed_against(best) == pytest.approx(1.5)


def add(case, name, role, error, seconds, precision=None):
    samples = [seconds * d for d in DRIFT]
    case.results.append(Result(name, role, "avx2 int16", error, samples, precision=precision))
    return case.results[-1]


def test_each_precision_is_ranked_against_the_peers_of_its_error_class():
    case = make_case()
    int8 = add(case, "woqgemm/int8", "ours", 1e-2, 1e-3, "int8")
    add(case, "too coarse", "peer", 3.1e-2, 1e-4)
    add(case, "ceiling", "ceiling", 1e-3, 1e-4)
    assert case.best_peer(int8).name == "onednn"
    add(case, "ggml", "peer", 3.1e-3, 1.25e-3)
    assert [case.best_peer(r).name for r in (case.results[0], int8)] == ["onednn", "ggml"]
    text = " ".join(table.summary(make_report(case)).split())
    assert "lead over the best peer under 3e-03 1 1.50x" in text
    assert "lead over the best peer under 3e-02 1 1.25x" in text
    assert "against ceiling (a ceiling) 1 0.10x" in text


def test_a_coarser_peer_is_shown_but_not_ranked_where_there_is_no_other():
    case = make_case()
    del case.results[1:]
    add(case, "ggml", "peer", 2e-2, 3e-3)
    text = table.summary(make_report(case))
    assert "1.50x ggml (coarser)" in text and "lead over" not in text


def test_a_yardstick_gives_the_worst_time_of_its_own_variant():
    cases = [make_case(64, 1.1e-2), make_case(80, 1.3e-2)]
    for case in cases:
        add(case, "woqgemm: per-row int8", "yardstick", 1e-3, 1e-2)
        add(case, "woqgemm/int8: per-row int8", "yardstick", 1e-3, 1e-3)
    text = " ".join(table.summary(make_report(*cases)).split())
    assert "time over per-row int8 2 1.20x - 1.20x 1.30x at 1000x1000 M=80" in text


@pytest.mark.parametrize("name", ["0.1.0/bench.json", "bench-schema-2.json"])
def test_stored_reports_are_ranked_and_compared(name, capsys):
    path = str(Path(__file__).with_name("stored") / name)
    assert main(["bench", "--load", path, "--compare", path]) == 0
    assert "lead over the best peer under 3e-03" in capsys.readouterr().out


def test_schema_1_gives_a_variant_the_precision_in_its_name(tmp_path):
    text = (Path(__file__).with_name("stored") / "0.1.0/bench.json").read_text()
    (tmp_path / "old").write_text(text.replace('"name": "woqgemm"', '"name": "woqgemm/int8/kn"'))
    ours, peer = results.load(tmp_path / "old").cases[0].results
    assert (ours.role, ours.rivals_under, peer.role) == ("ours", 3e-2, "peer")


def test_the_tables_give_the_figures():
    lines = [line.split() for line in table.case_table(make_case()).splitlines()]
    expected = "woqgemm 2 ms 5% 1.0 0.5 50% memory 1.0e-03 1.50x onednn avx2 int16"
    assert " ".join(lines[3]) == expected
    assert "stopped" in lines[5]
    text = " ".join(table.summary(make_report(make_case(), make_case(80, 1e-2))).split())
    assert "best peer under 3e-03 2 6.00x 1.50x 24.00x 1.50x at 1000x1000 M=1" in text
    assert "share of the read limit at M = 1 1 50%" in text
    assert "lead M=1 M=80 1000x1000 1.50x onednn 24.00x onednn" in text


def test_a_cliff_is_named_only_among_rows_that_shared_their_rounds():
    cases = [make_case(1, 2e-3), make_case(3, 6e-3), make_case(4, 4e-3)]
    assert "cliff" not in table.summary(make_report(*cases))
    for case in cases:
        case.swept = True
    assert "M=3 takes 1.50x the time of M=4" in table.summary(make_report(*cases))


@pytest.mark.parametrize(
    ("new", "slower"),
    [
        (make_case(seconds=2.4e-3), True),
        (make_case(seconds=2.4e-3, machine=0.7), True),
        (make_case(machine=1.5), False),
        (make_case(seconds=2.06e-3), False),
        (make_case(seconds=1e-3), False),
        (make_case(seconds=2.4e-3, jitter=(0.7, 0.85, 1, 1.15, 1.3)), False),
    ],
)
def test_compare_tells_a_slower_kernel_from_a_slower_or_noisy_machine(new, slower):
    (change,) = compare.changes(make_report(make_case()), make_report(new))
    assert change.is_regression == slower


def test_compare_names_the_shape_and_sets_the_status(tmp_path, capsys):
    old, new, other = (str(tmp_path / name) for name in ("old", "new", "other"))
    results.save(make_report(make_case(), make_case(m=4)), tmp_path / "old")
    results.save(make_report(make_case(), make_case(m=4, seconds=3e-3)), tmp_path / "new")
    results.save(make_report(make_case(m=5)), tmp_path / "other")
    assert main(["bench", "--load", old, "--compare", old]) == 0
    assert main(["bench", "--load", new, "--compare", old]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "SLOWER" in line]
    assert "1000x1000 M=4" in line and "+50%" in line
    assert main(["bench", "--load", other, "--compare", old]) == 2


def test_a_report_survives_its_file_and_a_failed_save(tmp_path):
    path, report = tmp_path / "report.json", make_report(make_case())
    results.save(report, path)
    with pytest.raises(ValueError):
        results.save(make_report(make_case(seconds=float("nan"))), path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert results.load(path) == report
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:50], "not a report"),
        (lambda text: "[]", "not a report"),
        (lambda text: "{}", "no 'schema'"),
        (lambda text: json.dumps(json.loads(text) | {"schema": 3}), "schema is 3"),
        (lambda text: text.replace('"peer"', '"judge"'), "role 'judge'"),
        (lambda text: text.replace("0.002,", "0,"), "samples must be positive"),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, spoil, message):
    path = tmp_path / "report.json"
    results.save(make_report(make_case()), path)
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=message):
        results.load(path)


def test_plots_are_drawn_from_a_saved_report(tmp_path):
    results.save(make_report(make_case(), make_case(80, 1e-2)), tmp_path / "report.json")
    assert main(["bench", "--load", str(tmp_path / "report.json"), "--plot", str(tmp_path)]) == 0
    pictures = sorted(tmp_path.glob("*.png"))
    assert [picture.name.split("-")[0] for picture in pictures] == ["roofline", "speed"]
    assert all(picture.read_bytes().startswith(b"\x89PNG") for picture in pictures)


@pytest.mark.parametrize("keep_slow", [False, True])
def test_rounds_alternate_and_only_slow_peers_are_stopped(monkeypatch, keep_slow):
    clock, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def timer(name, seconds, is_peer):
        def run(count):
            clock[0] += count * seconds
            order.append(name)
            return count

        return timing.Timer(run, is_peer=is_peer)

    timers = [timer("o", 5.0, False), timer("a", 0.2, True), timer("b", 0.5, True)]
    timers.append(timer("s", 0.7, True))
    timing.interleave(timers, 0, 3, keep_slow=keep_slow)
    assert "".join(order) == ("sbaooabssbao" if keep_slow else "sbaooabbao")
    assert timers[2].samples == pytest.approx([0.5] * 3)
    assert timers[3].stopped != keep_slow


def test_a_peer_is_slow_only_against_one_that_is_as_accurate():
    peers = [(0.2, 3e-2), (1.0, 3e-3), (1.0, 3e-2), (4.0, 3e-3)]
    timers = [timing.Timer(None, is_peer=True, error_class=e, samples=[s]) for s, e in peers]
    timing.interleave(timers, 0, 1, keep_slow=False)
    assert [timer.stopped for timer in timers] == [False, False, True, True]
