"""Pictures of a report: speed against M, and a roofline."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from woqgemm.bench.results import Case, Report, thread_text

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, NullLocator
except ImportError as error:
    raise ImportError(f"{error}; install woqgemm with its `bench` extra") from None

Key = TypeVar("Key", bound=Hashable)

# Colours that readers with any common colour blindness tell apart; markers differ too.
_OUR_COLOURS = ("#d55e00", "#8c2d04", "#f4a261", "#b2182b", "#7f6000", "#f768a1")
_PEER_STYLES = {
    "onnxruntime": ("#0072b2", "s"),
    "openvino-int8": ("#44aa99", "<"),
    "openvino": ("#117733", ">"),
    "onednn-int8": ("black", "1"),
    "ggml-plain": ("#999933", "2"),
    "ggml": ("#009e73", "^"),
    "onednn-fp32": ("#56b4e9", "D"),
    "onednn": ("#332288", "d"),
    "inductor": ("#cc79a7", "v"),
    "aten": ("#b8a100", "P"),
    "dense-fp32": ("#707070", "X"),
    "dense": ("#b0b0b0", "x"),
}
_LIMIT: dict[str, Any] = {"color": "black", "linewidth": 1.0, "linestyle": "--"}


def _group(cases: Iterable[Case], key: Callable[[Case], Key]) -> dict[Key, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups


def _styles(cases: list[Case]) -> dict[str, dict[str, Any]]:
    styles: dict[str, dict[str, Any]] = {}
    for i, name in enumerate(dict.fromkeys(r.name for c in cases for r in c.results if r.ours)):
        colour = _OUR_COLOURS[i % len(_OUR_COLOURS)]
        styles[name] = {"color": colour, "marker": "o", "linewidth": 1.6 if i else 2.6, "zorder": 4}
    for name in (r.name for c in cases for r in c.results if r.role in ("peer", "ceiling")):
        family = name if name in _PEER_STYLES else name.partition("-")[0]
        colour, marker = _PEER_STYLES.get(family, ("black", "."))
        styles[name] = {"color": colour, "marker": marker, "linewidth": 1.2, "markersize": 4.5}
    return styles


def _figure(title: str, panels: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    columns = panels if panels <= 3 else math.ceil(math.sqrt(panels))
    rows = math.ceil(panels / columns)
    inches = (max(size[0] * columns, 7.5), size[1] * rows + 1.0)
    figure = Figure(figsize=inches, dpi=130, layout="constrained")
    figure.suptitle(title, size=11.5, parse_math=False)
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
    for panel in axes:
        panel.grid(color="#e6e6e6", linewidth=0.7)
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _add_legend(figure: Figure) -> None:
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if entries:
        rows = math.ceil(len(entries) / int(figure.get_figwidth() / 1.8))
        columns = math.ceil(len(entries) / rows)
        figure.legend(
            entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False
        )


def _limit_gflops(case: Case) -> float:
    """The bound on our first variant, or NaN, which leaves a gap in a line."""
    engine = next((r.kernel for r in case.results if r.ours), None)
    if not case.bandwidth or engine not in case.peaks:
        return math.nan
    from_memory = statistics.median(case.bandwidth) * case.flops / case.weight_bytes
    return min(from_memory, statistics.median(case.peaks[engine])) / 1e9


def _label_leads(panel: Axes, row: list[Case], colour: str) -> None:
    """Writes our first variant's speed against the best peer over each of its points."""
    for case in row:
        ours = next((r for r in case.results if r.ours), None)
        if ours and (best := case.best_peer(ours)):
            panel.annotate(
                f"{ours.speed_against(best):.2f}×",
                (case.m, case.flops / ours.seconds / 1e9),
                (0, 8),
                textcoords="offset points",
                ha="center",
                color=colour,
                size=8.5,
                weight="bold",
                bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5},
            )


def _speed_figure(cases: list[Case], cpu: str) -> Figure:
    shapes, styles = _group(cases, lambda case: (case.n, case.k)), _styles(cases)
    title = f"{cases[0].kind}, {thread_text(cases[0].threads)}\n{cpu}"
    if any(r.role == "peer" for case in cases for r in case.results):
        title += "; labels give the speed against the best peer of the same error class"
    figure, axes = _figure(title, len(shapes), (5.0, 3.3))
    for panel, ((n, k), row) in zip(axes, shapes.items(), strict=True):
        row.sort(key=lambda case: case.m)
        for name, style in styles.items():
            points = [
                (c.m, c.flops / r.seconds / 1e9) for c in row for r in c.results if r.name == name
            ]
            if points:
                panel.plot(*zip(*points, strict=True), label=name, **style)
        ms, limits = [case.m for case in row], [_limit_gflops(case) for case in row]
        if not all(map(math.isnan, limits)):
            panel.plot(ms, limits, marker="_", label="machine's limit", **_LIMIT)
        ticks = ms if len(ms) <= 10 else [m for m in ms if m & (m - 1) == 0]
        _label_leads(panel, [case for case in row if case.m in ticks], _OUR_COLOURS[0])
        panel.margins(x=0.07, y=0.1)
        panel.set_xscale("log", base=2)
        panel.set_xticks(ticks, [str(m) for m in ticks])
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set(title=f"N = {n}, K = {k}", xlabel="M (rows of x)", ylabel="GFLOP/s")
        panel.set_ylim(bottom=0)
    _add_legend(figure)
    return figure


def _draw_roofs(panel: Axes, cases: list[Case], left: float, right: float) -> None:
    peaks = defaultdict(list)
    for case in cases:
        for engine, rates in case.peaks.items():
            peaks[engine].append(statistics.median(rates) / 1e9)
    if not peaks:
        return
    bandwidth = statistics.median(statistics.median(c.bandwidth) for c in cases) / 1e9
    for engine, rates in peaks.items():
        peak = statistics.median(rates)
        ridge = max(min(peak / bandwidth, right), left)
        xs = [left, ridge, right]
        panel.plot(xs, [min(x * bandwidth, peak) for x in xs], **_LIMIT)
        label = f"{engine}: {peak:.0f} GFLOP/s"
        panel.annotate(label, (right, peak), (0, 5), textcoords="offset points", ha="right", size=9)
    note = f"reading: {bandwidth:.1f} GB/s"
    panel.text(0.02, 0.97, note, transform=panel.transAxes, va="top", fontsize=9)


def _roofline_figure(cases: list[Case], cpu: str) -> Figure:
    by_threads, styles = _group(cases, lambda case: case.threads), _styles(cases)
    figure, axes = _figure(f"{cases[0].kind}\n{cpu}", len(by_threads), (5.5, 4.2))
    for panel, (threads, group) in zip(axes, sorted(by_threads.items()), strict=True):
        for name, style in styles.items():
            timed = [(c, r) for c in group for r in c.results if r.name == name]
            if timed:
                xs = [c.flops / c.weight_bytes for c, _ in timed]
                ys = [c.flops / r.seconds / 1e9 for c, r in timed]
                panel.plot(xs, ys, linestyle="none", alpha=0.8, label=name, **style)
        intensities = [case.flops / case.weight_bytes for case in group]
        _draw_roofs(panel, group, min(intensities) / 1.5, max(intensities) * 1.5)
        panel.set(xscale="log", yscale="log", title=thread_text(threads), ylabel="GFLOP/s")
        panel.set_xlabel("FLOP per byte of quantized weight")
        panel.margins(y=0.1)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    _add_legend(figure)
    return figure


def draw(report: Report, directory: Path) -> list[Path]:
    """Draws speed for each kind of weight and thread count, and a roofline for each kind."""
    cpu = report.machine.strip().partition("\n")[0].removeprefix("cpu:").strip()
    paths = []
    for kind, cases in _group(report.cases, lambda case: case.kind).items():
        figures = {f"roofline {kind}": _roofline_figure(cases, cpu)}
        for threads, group in _group(cases, lambda case: case.threads).items():
            figures[f"speed {kind} {thread_text(threads)}"] = _speed_figure(group, cpu)
        for name, figure in figures.items():
            paths.append(directory / (re.sub(r"\W+", "-", name) + ".png"))
            figure.savefig(paths[-1])
    return paths
