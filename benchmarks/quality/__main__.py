"""``python -m benchmarks.quality DATA [--tasks ...] [--margins ...] [--seeds ...]``.

Trains each task with each margin and seed, with no other options, and prints one table.
docs/results.md says what the data folder holds.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.quality.tasks import TASKS, Task
from largemargin import load_run
from largemargin.data import load_samples
from largemargin.evaluation import compare_all_pairs
from largemargin.training import Settings, TrainingFailedError, embed, train

Result = dict[str, Any]
_FIGURES = {
    "error": "Error, %",
    "eer": "EER, %",
    "misses": "Misses at FAR 1e-4, %",
    "recall": "Recall@1, %",
}


def measure(task: Task, root: Path, **options: Any) -> Result:
    """Train once, and return the figures as fractions, or the reason why training failed."""
    task.prepare(root)
    options["margin"], _, rule = options["margin"].partition("+")
    options["rivals"] = rule or None
    settings = task.settings | {name: value for name, value in options.items() if value is not None}
    with tempfile.TemporaryDirectory() as run:
        start = time.process_time()
        try:
            summary = train(root / task.data, run, Settings(**settings))
        except TrainingFailedError as error:
            return {"failure": str(error)}
        result = {"error": summary["test_error"], "seconds": time.process_time() - start}
        if task.unseen:
            samples, _ = load_samples(root / task.unseen, "all")
            pairs = compare_all_pairs(embed(load_run(run, "auto"), samples), samples.labels)
            misses = 1 - pairs.roc.tar_at_far(1e-4)
            result |= {"eer": pairs.roc.eer, "misses": misses, "recall": pairs.recall_at_1}
    return result


def tabulate(results: list[Result]) -> str:
    """Return a Markdown table with a row for each task, recipe and margin."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        steps = result["steps"] and f"{result['steps']:,} steps"
        task = ", ".join(filter(None, (result["task"], result["backbone"], steps)))
        groups.setdefault((task, result["margin"]), []).append(result)
    rows = [["Task", "Margin", "Seeds", *_FIGURES.values(), "CPU seconds"]]
    rows.append(["---"] * len(rows[0]))
    for (task, margin), group in groups.items():
        done = [result for result in group if "failure" not in result]
        failed = f" ({len(group) - len(done)} failed)" if len(done) < len(group) else ""
        figures = [_spread([100 * r[name] for r in done if name in r]) for name in _FIGURES]
        seconds = f"{statistics.fmean(r['seconds'] for r in done):.0f}" if done else ""
        rows.append([task, margin, f"{len(group)}{failed}", *figures, seconds])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _spread(values: list[float]) -> str:
    if not values:
        return ""
    mean = statistics.fmean(values)
    digits = 2 if mean < 10 else 1
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{mean:.{digits}f}{deviation}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder that holds the data sets")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--margins", nargs="+", default=["softmax", "lsoftmax"], metavar="NAME[+RULE]")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    add("--backbone", metavar="NAME", help="in place of each task's default")
    add("--steps", type=int, metavar="N", help="in place of each task's default")
    add("--log", type=Path, help="add each result to this file, and skip the runs that it holds")
    options = parser.parse_args(arguments)
    lines = (
        options.log.read_text("utf-8").splitlines() if options.log and options.log.exists() else []
    )
    logged, results = [json.loads(line) for line in lines], []
    for task, margin, seed in product(options.tasks, options.margins, options.seeds):
        settings = {
            "margin": margin,
            "seed": seed,
            "backbone": options.backbone,
            "steps": options.steps,
        }
        key = {"task": task, **settings}
        result = next((old for old in logged if key.items() <= old.items()), None)
        if result is None:
            try:
                result = key | measure(TASKS[task], options.data, **settings)
            except (OSError, ValueError) as error:
                parser.exit(1, f"{task}: {error}\n")
            if options.log:
                with options.log.open("a", encoding="utf-8") as file:
                    print(json.dumps(result), file=file)
        results.append(result)
    print(tabulate(results))


if __name__ == "__main__":
    main()
