"""A report as text."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from woqgemm.bench.results import Case, Report, Result, ratios, spread, thread_text, weight_kind

_HEADINGS = ("", "time", "spread", "GFLOP/s", "GB/s", "of limit", "error", "vs best peer", "kernel")

Figures = list[tuple[float, Case]]


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e6:.4g} us"


def grid(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def header(report: Report) -> str:
    facts = [line for line in report.machine.splitlines() if ": no" not in line]
    lines = ["; ".join(facts), ", ".join(f"{k} {v}" for k, v in report.versions.items())]
    return "\n".join(lines + [f"MISSING {name}: {why}" for name, why in report.missing.items()])


def _result_row(case: Case, result: Result) -> list[str]:
    best, limit = (case.best_peer(result), case.limit(result)) if result.ours else (None, None)
    note = f" (slow: stopped after {len(result.samples)})" if result.stopped_early else ""
    note += " (a ceiling, not a peer)" * (result.role == "ceiling")
    return [
        result.name,
        duration(result.seconds),
        f"{spread(result.samples):.0%}" if len(result.samples) > 1 else "",
        f"{case.flops / result.seconds / 1e9:.1f}",
        f"{case.weight_bytes / result.seconds / 1e9:.1f}",
        f"{statistics.median(limit[1]):.0%} {limit[0]}" if limit else "",
        f"{result.error:.1e}",
        f"{result.speed_against(best):.2f}x {best.name}" if best else "",
        result.kernel + note,
    ]


def case_table(case: Case) -> str:
    facts = [f"{max((len(r.samples) for r in case.results), default=0)} rounds"]
    if case.bandwidth:
        facts.append(f"read {statistics.median(case.bandwidth) / 1e9:.1f} GB/s")
    facts += [f"{e} {statistics.median(r) / 1e9:.0f} GFLOP/s" for e, r in case.peaks.items()]
    rows = [_result_row(case, result) for result in case.results]
    lines = ["", f"{case.label} ({', '.join(facts)})", *grid([_HEADINGS, *rows])]
    lines += [f"  WRONG {name}: {why}" for name, why in case.wrong.items()]
    lines += [f"  not timed, {name}: {why}" for name, why in case.absent.items()]
    return "\n".join(lines)


def _mean(values: Sequence[float], style: str) -> str:
    return style.format(statistics.geometric_mean(values)) if values else "-"


def _summary_row(name: str, figures: Figures, style: str, *, less_is_better: bool) -> list[str]:
    worst, where = (max if less_is_better else min)(figures, key=lambda figure: figure[0])
    return [
        name,
        str(len(figures)),
        _mean([value for value, _ in figures], style),
        _mean([value for value, case in figures if case.m < 16], style),
        _mean([value for value, case in figures if case.m >= 16], style),
        f"{style.format(worst)} at {where.where}",
    ]


def _summary_rows(timed: list[tuple[Case, Result]]) -> list[list[str]]:
    leads, speeds, shares, times, errors = (defaultdict[str, Figures](list) for _ in range(5))
    for case, result in timed:
        if best := case.best_peer(result):
            name = f"lead over the best peer under {result.rivals_under:.0e}"
            leads[name].append((result.speed_against(best), case))
        for other in case.results:
            if other.role in ("peer", "ceiling") or other is case.results[0] is not result:
                name = f"  against {other.name}{' (a ceiling)' * (other.role == 'ceiling')}"
                speeds[name].append((result.speed_against(other), case))
        if limit := case.limit(result):
            share = (statistics.median(limit[1]), case)
            shares["share of the limit"].append(share)
            if case.m >= 64:
                shares["share of the limit at M >= 64"].append(share)
        if case.m == 1 and case.bandwidth:
            share = (statistics.median(case.read_shares(result)), case)
            shares["share of the read limit at M = 1"].append(share)
        for change, yardstick in case.yardsticks(result).items():
            times[f"time over {change}"].append((yardstick.speed_against(result), case))
        if result.error:
            errors["error"].append((result.error, case))
    return [
        _summary_row(name, figures, style, less_is_better=less_is_better)
        for rows, style, less_is_better in (
            (leads | speeds, "{:.2f}x", False),
            (shares, "{:.0%}", False),
            (times, "{:.2f}x", True),
            (errors, "{:.1e}", True),
        )
        for name, figures in rows.items()
    ]


def _leads_by_shape(timed: list[tuple[Case, Result]]) -> list[str]:
    """The lead over the best peer, a row for each shape and a column for each M."""
    cells: dict[str, dict[int, str]] = defaultdict(dict)
    for case, result in timed:
        if best := case.best_peer(result) or case.best_peer(result, any_class=True):
            name = best.name + " (coarser)" * (best.error >= result.rivals_under)
            cells[f"{case.n}x{case.k}"][case.m] = f"{result.speed_against(best):.2f}x {name}"
    ms = sorted({m for row in cells.values() for m in row})
    rows = [[shape, *(row.get(m, "-") for m in ms)] for shape, row in cells.items()]
    return grid([["lead", *(f"M={m}" for m in ms)], *rows]) if rows else []


def _steepest_cliff(timed: list[tuple[Case, Result]]) -> list[str]:
    """The M that takes longest against a larger M, of those that shared their rounds."""
    pairs = [
        (larger.speed_against(smaller), a, b.m)
        for a, smaller in timed
        for b, larger in timed
        if a.swept and b.swept and (a.n, a.k) == (b.n, b.k) and a.m < b.m
    ]
    if not pairs:
        return []
    factor, case, m = max(pairs, key=lambda pair: pair[0])
    return [f"  steepest cliff: {case.where} takes {factor:.2f}x the time of M={m}"]


def _packing_table(report: Report) -> list[str]:
    rows = [["", "time", "GB/s", "vs memcpy", "packed size"]]
    for p in report.packing:
        kind = weight_kind(p.format, p.group_size, p.zeros)
        seconds = statistics.median(p.pack)
        rows.append(
            [
                f"{kind}, {p.n}x{p.k}, {thread_text(p.threads)}",
                duration(seconds),
                f"{p.weight_bytes / seconds / 1e9:.1f}",
                f"{statistics.median(ratios(p.memcpy, p.pack)):.2f}x",
                f"{p.packed_bytes / p.weight_bytes - 1:+.2%}",
            ]
        )
    return ["", "Packing, against memcpy and the size of codes and scales", *grid(rows)]


def summary(report: Report) -> str:
    lines = _packing_table(report) if report.packing else []
    if report.call_overhead:
        rows = [[name, duration(seconds)] for name, seconds in report.call_overhead.items()]
        lines += ["", "A call from Python at M=1, N=K=64, from the cache", *grid(rows)]
    groups: dict[str, list[tuple[Case, Result]]] = defaultdict(list)
    for case in report.cases:
        for result in (r for r in case.results if r.ours):
            title = f"{result.name}: {case.kind}, {thread_text(case.threads)}"
            groups[title].append((case, result))
    for title, timed in groups.items():
        if rows := _summary_rows(timed):
            headings = ["", "cases", "geomean", "M < 16", "M >= 16", "worst"]
            lines += ["", title, *grid([headings, *rows]), *_steepest_cliff(timed)]
            lines += _leads_by_shape(timed)
    problems = [f"MISSING {name}: {why}" for name, why in report.missing.items()]
    problems += [f"WRONG {n}, {c.label}: {why}" for c in report.cases for n, why in c.wrong.items()]
    return "\n".join(lines + [""] * bool(problems) + problems)
