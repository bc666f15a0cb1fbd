"""Forward and backward beside the peers and the floor."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.report import Result, ratio, table, verdict
from benchmarks.timing import ON_GPU, Run, median_ms, peak_mib
from benchmarks.work import Shape, batch_for, check_agreement, floors, head_for, step

SHAPES = [(256, 256, 10), (128, 192, 5994), (256, 512, 10575), (256, 512, 93431), (512, 512, 93431)]
GPU_SHAPES = [(1024, 512, 360232), (512, 512, 2059906), (4096, 512, 257488)]
OURS, HAND, PML = "Ours", "Hand-written", "PML"
_COMPILED = " compiled"


class Case(NamedTuple):
    margin: str
    shape: Shape
    ms: dict[str, float]  # A contender that ran out of memory is absent.
    mib: dict[str, float]
    floor: float

    def best(self, *names: str, modes: tuple[str, ...] = ("", _COMPILED)) -> float:
        return min(self.ms.get(name + mode, float("inf")) for name in names for mode in modes)


def run() -> Result:
    fixed = [Shape(*shape) for shape in SHAPES + (GPU_SHAPES if ON_GPU else [])]
    cases, margin_free = [], []
    for shape in [*fixed, *_random_shapes()]:
        print(f"Timing {shape}", file=sys.stderr, flush=True)
        measured, references = _measure(shape)
        cases += measured
        margin_free.append({"B, D, C": shape, **references})
    cases.sort(key=lambda case: list(peers.MARGINS).index(case.margin))
    parts = [
        "Milliseconds, eager / compiled. The last three shapes of each margin are random.",
        table([_speed_row(case) for case in cases]),
        "Peak memory of an eager step in MiB, the gradients included:",
        table([{"Margin": case.margin, "B, D, C": case.shape, **case.mib} for case in cases]),
        "Plain softmax without a margin, in the same run, in milliseconds:",
        table(margin_free),
    ]
    return Result("\n\n".join(parts), _chart([case for case in cases if case.shape in fixed]))


def _random_shapes() -> list[Shape]:
    classes = [(20, 1000), (8000, 30000), (250_000, 900_000) if ON_GPU else (90_000, 130_000)]
    return [
        Shape(*(random.randrange(*span) | 1 for span in [(64, 384), (128, 512), counts]))
        for counts in classes
    ]


def _measure(shape: Shape) -> tuple[list[Case], dict[str, float]]:
    torch.compiler.reset()
    x, labels = batch_for(shape)
    groups = {margin: _contenders(margin, shape, x, labels) for margin in peers.MARGINS}
    weight = head_for(shape, peers.MARGINS["L-Softmax"]).weight
    plain = peers.margin_free()
    plain["Linear + CE" + _COMPILED] = _compiled(plain["Linear + CE"])
    groups["none"] = _agreeing(
        {name: step(partial(loss, x, weight, labels), x, weight) for name, loss in plain.items()}
    )
    groups["floor"] = floors(shape)
    flat = {(group, name): run for group, runs in groups.items() for name, run in runs.items()}
    times = median_ms(flat, seconds=8, rounds=7)
    ms = {group: {name: times[group, name] for name in runs} for group, runs in groups.items()}
    cases = []
    for margin in peers.MARGINS:
        eager = {name: run for name, run in groups[margin].items() if _COMPILED not in name}
        mib = {name: round(peak_mib(run)) for name, run in eager.items()}
        cases.append(Case(margin, shape, ms[margin], mib, max(ms["floor"].values())))
    return cases, ms["none"]


def _contenders(margin: str, shape: Shape, x: torch.Tensor, labels: torch.Tensor) -> dict[str, Run]:
    head = head_for(shape, peers.MARGINS[margin])
    library = peers.metric_learning(margin, head.weight)
    runs = {}
    for mode, wrap in [("", lambda loss: loss), (_COMPILED, _compiled)]:
        hand = partial(wrap(peers.HAND_WRITTEN[margin]), x, head.weight, labels)
        runs[OURS + mode] = step(partial(wrap(head), x, labels), x, head.weight)
        runs[HAND + mode] = step(hand, x, head.weight)
        runs[PML + mode] = _transposing(step(partial(wrap(library), x, labels), x, library.W))
    return _agreeing(runs)


def _compiled(loss: Callable) -> Callable:
    return torch.compile(loss, dynamic=False)


def _transposing(run: Callable[[], list[torch.Tensor]]) -> Run:
    def transposed() -> list[torch.Tensor]:
        *results, grad_weight = run()
        return [*results, grad_weight.T]

    return transposed


def _agreeing(runs: dict[str, Run]) -> dict[str, Run]:
    """Check every run against the first, and drop those that the device has no room for."""
    expected, fitting = next(iter(runs.values()))(), {}
    for name, run in runs.items():
        try:
            check_agreement(name, run(), expected)
            fitting[name] = run
        except torch.OutOfMemoryError:
            print(f"{name} ran out of memory", file=sys.stderr)
    return fitting


def _speed_row(case: Case) -> dict[str, object]:
    def both(name: str) -> str:
        times = (case.ms.get(name + mode) for mode in ("", _COMPILED))
        return " / ".join("no room" if ms is None else f"{ms:.{_digits(ms)}f}" for ms in times)

    return {
        "Margin": case.margin,
        "B, D, C": case.shape,
        **{name: both(name) for name in (OURS, HAND, PML)},
        "Floor": case.floor,
        "Best peer / ours": ratio(case.best(HAND, PML), case.best(OURS)),
        "Ours / floor": ratio(case.best(OURS), case.floor),
        "Target": verdict(_meets_target(case)),
    }


def _digits(ms: float) -> int:
    return 0 if ms >= 100 else 1 if ms >= 10 else 2


def _meets_target(case: Case) -> bool:
    ours, peer, classes = case.best(OURS), case.best(HAND, PML), case.shape.classes

    def like_for_like(mode: str, *names: str) -> float:
        return case.best(*names, modes=(mode,))

    if ON_GPU and classes >= 250_000:
        past_floor = peer / 2 < case.floor
        fast = peer >= 2 * ours or (past_floor and ours <= 1.3 * case.floor)
        return fast and case.best(PML) >= 5 * ours
    if ON_GPU and classes >= 90_000:
        return all(
            like_for_like(mode, HAND, PML) >= factor * like_for_like(mode, OURS)
            for mode, factor in [("", 2), (_COMPILED, 1.5)]
        )
    if not ON_GPU and classes >= 8000:
        return ours <= 1.1 * case.floor or (classes >= 90_000 and peer >= 2 * ours)
    return all(
        like_for_like(mode, OURS) <= min(like_for_like(mode, PML), like_for_like(mode, HAND) + 0.5)
        for mode in ("", _COMPILED)
    )


def _chart(cases: list[Case]) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    colours = {OURS: "#d9480f", HAND: "#4c6a92", PML: "#adb5bd"}
    for axes, margin in zip(figure.subplots(1, 2, sharey=True), peers.MARGINS, strict=True):
        own = [case for case in cases if case.margin == margin]
        for place, (name, colour) in enumerate(colours.items()):
            rows = [row + (place - 1) * 0.27 for row in range(len(own))]
            lengths = [case.best(name) / case.best(OURS) for case in own]
            lengths = [0 if length == float("inf") else length for length in lengths]
            axes.bar_label(axes.barh(rows, lengths, 0.26, color=colour, label=name), fmt=" %.1f")
        axes.set(title=margin, xlabel="Time of a step, relative to ours (eager or compiled)")
        axes.set_yticks(range(len(own)), [str(case.shape) for case in own])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("B, D, C")
    figure.axes[0].invert_yaxis()
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
