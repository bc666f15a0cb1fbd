"""Results as Markdown, and their places in the docs."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from benchmarks.timing import DEVICE, ON_GPU

_DOCS = Path(__file__).parent.parent / "docs"


class Result(NamedTuple):
    text: str
    chart: Figure | None = None
    misses: Sequence[str] = ()  # Targets that the run missed. They are printed, never written.


def table(rows: list[dict[str, object]]) -> str:
    columns = list({name: None for row in rows for name in row})
    cells = [[_cell(row.get(name, "")) for name in columns] for row in rows]
    return "\n".join(
        f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells]
    )


def ratio(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}x"


def describe_machine() -> str:
    if ON_GPU:
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}."
    cpu = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return f"{cpu} ({vectors}), {threads} threads, torch {torch.__version__}."


def write_to_docs(section: str, result: Result) -> None:
    """Replace what lies between this section's markers, for this kind of device."""
    text = result.text
    if result.chart is not None:
        picture = f"images/{section}_{DEVICE.type}.png"
        result.chart.savefig(_DOCS / picture, dpi=110)
        text = f"![The times in the table below, as bars]({picture})\n\n{text}"
    marked = re.compile(rf"(<!-- benchmark {section} {DEVICE.type} -->\n).*?(<!-- end -->)", re.S)
    for page in _DOCS.glob("*.md"):
        content = page.read_text(encoding="utf-8")
        if found := marked.search(content):
            updated = f"{content[: found.end(1)]}{text}\n{content[found.start(2) :]}"
            page.write_text(updated, encoding="utf-8")
            return
    raise LookupError(f"No page in {_DOCS} has a place for {section} on {DEVICE.type}.")


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
