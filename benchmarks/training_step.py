"""Forward and backward beside the peers and the floor."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.report import Result, ratio, table
from benchmarks.timing import DTYPE, ON_GPU, Run, median_ms, peak_mib
from benchmarks.work import Shape, batch_for, check_agreement, head_for, step, three_products

SHAPES = [(256, 256, 10), (128, 192, 5994), (256, 512, 93431)]
GPU_SHAPES = [(512, 512, 93431), (1024, 512, 360232), (512, 512, 2059906), (4096, 512, 257488)]
# For large heads on a GPU: how many times the best peer, or how close to the floor.
_GPU_TARGETS = {2059906: (2, 0), 360232: (1.6, 0), 257488: (float("inf"), 1.25)}
OURS, HAND, COMPILED, GRAPHED, PML = "Ours", "Hand-written", "Compiled", "Graphed", "PML"
PLAIN = "Linear + CE"


class Case(NamedTuple):
    margin: str
    shape: Shape
    ms: dict[str, float]  # A contender that ran out of memory is absent.
    mib: dict[str, int]
    floor: float

    def best(self, *names: str) -> float:
        return min(self.ms.get(name, float("inf")) for name in names)

    def best_peer(self) -> float:
        return self.best(HAND, COMPILED, GRAPHED, PML)


def run() -> Result:
    fixed = [Shape(*shape) for shape in SHAPES + GPU_SHAPES * ON_GPU]
    cases = _measure_all([*fixed, *_random_shapes()], DTYPE)
    result = _report(cases, DTYPE, "three")
    return result._replace(chart=_chart([case for case in cases if case.shape in fixed]))


def run_cpu_bfloat16() -> Result:
    cases = _measure_all([Shape(*SHAPES[-1]), *_random_shapes()[::2]], torch.bfloat16)
    return _report(cases, torch.bfloat16, "two")


def _random_shapes() -> list[Shape]:
    classes = [(20, 1000), (8000, 30000), (250_000, 900_000) if ON_GPU else (90_000, 130_000)]
    return [
        Shape(*(random.randrange(*span) | 1 for span in [(64, 384), (128, 512), counts]))
        for counts in classes
    ]


def _measure_all(shapes: list[Shape], dtype: torch.dtype) -> list[Case]:
    return [_measure(margin, shape, dtype) for margin in peers.MARGINS for shape in shapes]


def _measure(margin: str, shape: Shape, dtype: torch.dtype) -> Case:
    """Time one margin at one shape, so that the device holds one weight at a time."""
    print(f"Timing {margin} at {shape}", file=sys.stderr, flush=True)
    torch.compiler.reset()
    runs, floors = _contenders(margin, shape, dtype), three_products(shape, dtype)
    # NumPy's threads spin after a product, and would take the cores from whatever came next.
    apart = {name: floors.pop(name) for name in ["NumPy"] if name in floors}
    times = median_ms({**runs, **floors}, seconds=3, rounds=5)
    mib = {name: round(peak_mib(runs[name])) for name in (OURS, HAND, PML) if name in runs}
    times |= median_ms(apart, seconds=0.5, rounds=3) if apart else {}
    ms: dict[str, float] = {}
    for name in runs:  # Of a contender's variants, the fastest counts.
        contender = name.partition(",")[0]
        ms[contender] = min(times[name], ms.get(contender, float("inf")))
    return Case(margin, shape, ms, mib, min(times[name] for name in [*floors, *apart]))


def _contenders(margin: str, shape: Shape, dtype: torch.dtype) -> dict[str, Run]:
    head, (x, labels) = head_for(shape, peers.MARGINS[margin]), batch_for(shape)
    weight, hand = head.weight, peers.HAND_WRITTEN[margin]
    selecting, library = partial(hand, put=peers.select), peers.metric_learning(margin, weight)

    def of(loss: Callable) -> Run:
        return step(partial(loss, x, weight, labels), x, weight, dtype=dtype)

    runs = {
        OURS: step(partial(head, x, labels), x, weight, dtype=dtype),
        HAND: of(hand),
        f"{COMPILED}, scatter": of(torch.compile(hand, dynamic=False)),
        f"{COMPILED}, where": of(torch.compile(selecting, dynamic=False)),
        PML: step(partial(library, x, labels), x, weight, dtype=dtype),
    }
    if ON_GPU:
        graphed = of(torch.compile(selecting, dynamic=False, mode="reduce-overhead"))
        runs[GRAPHED] = lambda: (torch.compiler.cudagraph_mark_step_begin(), graphed())[1]
    plain = {f"{PLAIN}, {name}": of(loss) for name, loss in peers.margin_free().items()}
    return _agreeing(runs, dtype) | _agreeing(plain, dtype)


def _agreeing(runs: dict[str, Run], dtype: torch.dtype) -> dict[str, Run]:
    """Check every run against the first, and drop those that the device has no room for."""
    expected, fitting = None, {}
    for name, run in runs.items():
        try:
            results = run()
        except torch.OutOfMemoryError:
            print(f"{name} ran out of memory", file=sys.stderr)
            continue
        expected = expected or results
        check_agreement(name, results, expected, dtype)
        fitting[name] = run
    return fitting


def _report(cases: list[Case], dtype: torch.dtype, random_shapes: str) -> Result:
    names = [OURS, HAND, COMPILED, *[GRAPHED] * ON_GPU, PML, PLAIN]
    rows = [
        {
            "Margin": case.margin,
            "B, D, C": case.shape,
            **{name: case.ms.get(name, "no room") for name in names},
            "Floor": case.floor,
            "Best peer / ours": ratio(case.best_peer(), case.ms[OURS]),
            "Ours / floor": ratio(case.ms[OURS], case.floor),
            "Peak MiB: ours, hand-written, PML": ", ".join(map(str, case.mib.values())),
        }
        for case in cases
    ]
    heading = (
        f"Milliseconds, with products in {str(dtype).removeprefix('torch.')}. The last "
        f"{random_shapes} shapes of each margin are random."
    )
    misses = [f"{case.margin} at {case.shape}" for case in cases if not _meets_target(case, dtype)]
    return Result(f"{heading}\n\n{table(rows)}", misses=misses)


def _meets_target(case: Case, dtype: torch.dtype) -> bool:
    ours, classes = case.ms[OURS], case.shape.classes
    if ON_GPU and classes <= 100_000:
        return 2 * ours <= case.best(HAND) and ours <= case.best(COMPILED)
    if not ON_GPU and classes < 90_000:
        return ours <= case.best(HAND)
    on_cpu = (2, 1.1) if dtype == torch.float32 else (3, 1.25)
    times, closeness = _GPU_TARGETS.get(classes, (1.6, 1.25)) if ON_GPU else on_cpu
    return times * ours <= case.best_peer() or ours <= closeness * case.floor


def _chart(cases: list[Case]) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    colours = {OURS: "#d9480f", COMPILED: "#1c3f6e", HAND: "#7494bd", PML: "#adb5bd"}
    for axes, margin in zip(figure.subplots(1, 2, sharey=True), peers.MARGINS, strict=True):
        own = [case for case in cases if case.margin == margin]
        for place, (name, colour) in enumerate(colours.items()):
            rows = [row + (place - 1.5) * 0.21 for row in range(len(own))]
            lengths = [case.ms.get(name, 0) / case.ms[OURS] for case in own]
            axes.bar_label(axes.barh(rows, lengths, 0.2, color=colour, label=name), fmt=" %.1f")
        axes.set(title=margin, xlabel="Time of a step, relative to ours")
        axes.set_yticks(range(len(own)), [str(case.shape) for case in own])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("B, D, C")
    figure.axes[0].invert_yaxis()
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
