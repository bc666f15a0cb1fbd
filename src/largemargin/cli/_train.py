"""``largemargin train``: start or resume a run, from a data set or a Caffe solver."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from largemargin import training
from largemargin._extras import needs_extra
from largemargin.training import (
    DESCRIPTION,
    MISTAKES,
    PRESETS,
    RunFolder,
    Settings,
    check_repeated,
    complete_options,
    saved_settings,
)

_Options = dict[str, Any]
_SOLVER_ONLY = ("weights", "solver_data")
_FOR_BOTH = ("seed", "steps", "image_size", "precision")
_FOR_ANY_RUN = ("device", "stop_after")

_log = logging.getLogger(__name__)


def train(
    out: str, data: str | None = None, resume: bool = False, overwrite: bool = False, **options: Any
) -> None:
    # A run that was killed before it wrote anything starts again.
    starts = not resume or (data is not None and not (Path(out) / DESCRIPTION).exists())
    folder = None if starts else RunFolder.open(out)
    if folder is None and data is None:
        raise ValueError("DATA is required, unless you --resume")
    if options.get("stop_after") == 0:
        raise ValueError("--stop-after must be at least 1")
    if folder.kind == "caffe" if folder else str(data).lower().endswith(".prototxt"):
        summary = _run_solver(str(data), out, folder, overwrite, options)
    else:
        _refuse(set(options) & set(_SOLVER_ONLY), "applies only to a Caffe solver")
        how = _take(options, (*_FOR_ANY_RUN, "test_data", "workers"))
        earlier = options.pop("start_from", None)
        given = _given_settings(options)
        if folder:
            _check_unchanged(given, folder)
            if earlier is not None:
                check_repeated(
                    folder, {"start_from": str(Path(earlier).resolve())}, folder.settings
                )
            summary = training.resume(folder, data, **how)
        else:
            summary = training.train(
                str(data), out, Settings(**given), start_from=earlier, overwrite=overwrite, **how
            )
    if os.environ.get("RANK", "0") == "0":
        if (page := Path(out, MISTAKES)).exists():
            _log.info("Mistakes and doubtful labels are shown in %s", page)
        print(_describe(summary, out))


def _run_solver(
    solver: str, out: str, folder: RunFolder | None, overwrite: bool, options: _Options
) -> dict[str, Any]:
    how, start = _take(options, _FOR_ANY_RUN), _take(options, (*_SOLVER_ONLY, *_FOR_BOTH))
    _refuse(options, "does not apply to a Caffe solver, whose files are the recipe")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("a Caffe solver runs in one process, not under torchrun")
    with needs_extra("caffe", "a Caffe solver"):
        from largemargin import caffe
    data = start.pop("solver_data", None)
    if folder:
        return caffe.resume_solver(folder, data=data, **start, **how)
    return caffe.train_solver(solver, out, data=data, overwrite=overwrite, **start, **how)


def _take(options: _Options, names: Iterable[str]) -> _Options:
    return {name: options.pop(name) for name in names if name in options}


def _refuse(names: Iterable[str], reason: str) -> None:
    if name := min(names, default=None):
        option = name.removeprefix("solver_").removeprefix("start_").replace("_", "-")
        raise ValueError(f"--{option} {reason}")


def _given_settings(options: _Options) -> _Options:
    """Return the fields of `Settings` that the options set, on top of any preset's."""
    name = options.pop("preset", None)
    if name is not None and name not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, got {name!r}")
    preset = dict(PRESETS.get(name, {}))
    margin = dict(options.pop("margin_option", ())) | _take(options, ("m", "scale", "anneal"))
    if options.get("margin", "lsoftmax") in ("lsoftmax", "sphereface"):
        margin = preset.get("margin_options", {}) | margin
    if "epochs" in options:
        preset.pop("steps", None)
    return {**preset, **options, "margin_options": margin}


def _check_unchanged(given: _Options, folder: RunFolder) -> None:
    """Allow the first command to be repeated with --resume, but nothing in it to differ."""
    saved = asdict(saved_settings(folder))
    name, recorded, asked = saved["margin"], saved["margin_options"], given["margin_options"]
    if asked.get("anneal") == "self-paced" and str(recorded.get("anneal")).startswith("self-paced"):
        del asked["anneal"]  # It stood for the numbers of the release that began the run.
    if given.get("margin", name) == name:
        classes = len(folder.class_names)
        saved["margin_options"] = complete_options(name, recorded, classes)
        given["margin_options"] = complete_options(name, recorded | asked, classes)
    if "rivals" in given:
        given["rivals"] = Settings(rivals=given["rivals"]).rivals
    check_repeated(folder, given, saved)


def _describe(summary: dict[str, Any], out: str) -> str:
    steps = f"{summary['steps']:,}"
    state = "Trained" if summary["finished"] else "Paused after"
    if not summary["finished"]:
        steps += f" of {summary['planned_steps']:,}"
    score = ""
    if count := summary["test_samples"]:
        wrong = round(summary["test_error"] * count)
        score = f" Test error {summary['test_error']:.2%} ({wrong:,} of {count:,})."
    return f"{state} {steps} steps in {summary['seconds']:.0f} s.{score} The run is in {out}"
