"""The commands that judge listed pairs: ``score``, and ``evaluate`` on a ``.bin`` file."""

import json
import logging
import sys
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from largemargin import training
from largemargin._files import refuse_existing, replacing
from largemargin.cli._output import write_table
from largemargin.data import trained_rows
from largemargin.evaluation import (
    Roc,
    Trials,
    read_packed_pairs,
    read_trials,
    score_trials,
    verify_pairs,
)
from largemargin.runs import load_run

_VECTORS = ("embeddings", "features")
_NAMES = ("names", "keys", "ids", "paths")

_log = logging.getLogger(__name__)


def score(
    embeddings: str,
    trials: str,
    cohort: str | None = None,
    top: int | None = None,
    subtract_mean: str | None = None,
    p_target: float = 0.01,
    out: str | None = None,
    overwrite: bool = False,
    as_json: bool = False,
) -> None:
    if top is not None and cohort is None:
        raise ValueError("--top goes with --cohort")
    if not 0 < p_target < 1:
        raise ValueError(f"--p-target must lie between 0 and 1, got {p_target}")
    if out is not None:
        refuse_existing(Path(out), overwrite)
    vectors, names = _read_embeddings(embeddings)
    listed = read_trials(trials, names)
    if as_json and listed.same is None:
        raise ValueError(f"{trials} has no labels, so there is no report for --json")
    options: dict[str, Any] = {} if top is None else {"top": top}
    if cohort is not None:
        options["cohort"] = _read_embeddings(cohort)[0]
    if subtract_mean is not None:
        options["mean"] = _read_embeddings(subtract_mean)[0].mean(0, dtype=np.float64)
    scores = score_trials(vectors, listed.first, listed.second, **options)
    if out is not None or listed.same is None:
        _write_scores(out, listed, scores)
    if listed.same is None:
        return

    roc = Roc.from_scores(scores, listed.same)
    report = {
        "trials": len(scores),
        "targets": roc.same_pairs,
        "scoring": "cosine" if cohort is None else "AS-norm",
        "eer": roc.eer,
        "eer_threshold": roc.eer_threshold,
        "min_dcf": roc.min_dcf(p_target),
        "p_target": p_target,
    }
    lines = {
        "trials": f"{len(scores):,}, of which {roc.same_pairs:,} are targets",
        "EER": f"{roc.eer:.3%} at the {report['scoring']} score {roc.eer_threshold:.4f}",
        "minDCF": f"{report['min_dcf']:.4f} at p_target {p_target:g}",
    }
    _print(report, lines, as_json)


def _read_embeddings(file: str) -> tuple[np.ndarray, Sequence[object]]:
    """Return the vectors and names of an ``.npz``: a matrix, or else one vector for each name."""
    with Path(file).open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise ValueError(f"{file} is damaged or not an .npz archive")
    try:
        with np.load(file, allow_pickle=False) as archive:
            if key := next((key for key in _VECTORS if key in archive), None):
                vectors = archive[key]
                given = next((archive[name] for name in _NAMES if name in archive), None)
                names = np.arange(len(vectors)) if given is None else given
            else:
                names, rows = np.array(archive.files), [row.squeeze() for row in archive.values()]
                if {row.ndim for row in rows} != {1} or len({row.shape for row in rows}) > 1:
                    raise ValueError(
                        "expected arrays called embeddings and names, or one vector for each "
                        f"name, got {archive.files[:5]}"
                    )
                vectors = np.stack(rows)
        if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or names.shape != vectors.shape[:1]:
            raise ValueError(
                "expected (N, D) numbers and N names, "
                f"got {vectors.shape} of {vectors.dtype} and {names.shape}"
            )
        return vectors, names.astype(str).tolist()
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        hint = " (save names with astype(str))" if "allow_pickle" in str(error) else ""
        raise ValueError(f"{file}: {error}{hint}") from error


def _write_scores(out: str | None, trials: Trials, scores: np.ndarray) -> None:
    """Write CSV, or for a file of another suffix, the lines that Kaldi's scripts read."""
    columns = {"enrol": trials.listed[:, 0], "test": trials.listed[:, 1], "score": scores}
    labels = {} if trials.same is None else {"label": trials.same.astype(int)}
    if out is None:
        write_table(sys.stdout, columns | labels)
        return
    with replacing(Path(out)) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
        if partial.suffix.lower() == ".csv":
            write_table(stream, columns | labels)
        else:
            rows = zip(*(column.tolist() for column in columns.values()), strict=True)
            stream.writelines(f"{enrol} {test} {value:.9g}\n" for enrol, test, value in rows)
    _log.info("Wrote %s scores to %s", f"{len(scores):,}", out)


def _print(report: dict[str, Any], lines: dict[str, str], as_json: bool) -> None:
    text = "\n".join(f"{name:18} {value}" for name, value in lines.items())
    print(json.dumps(report, indent=2) if as_json else text)


def is_packed(file: Path) -> bool:
    """Return whether a file is a pickled ``.bin``. A CIFAR batch starts with a small label."""
    if file.suffix.lower() != ".bin" or not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(1) in (b"\x80", b"(")


def evaluate_packed(
    run: str, data: str, fars: Sequence[float], as_json: bool, device: str = "auto"
) -> None:
    """Run insightface's protocol: an image's embedding is its own plus its mirror image's."""
    model, pairs = load_run(run, device), read_packed_pairs(data)
    samples, rows = pairs.samples()
    fair = ~trained_rows(samples, training.RunFolder.open(run).data)[rows].any(1)
    if not fair.any():
        raise ValueError(f"the run was trained on an image of every pair in {data}")
    if not fair.all():
        _log.info("Leaving out %d pairs with an image that the run was trained on.", (~fair).sum())
    embeddings = training.embed(model, samples)
    with model.preprocess.register_forward_pre_hook(lambda _, images: images[0].flip(-1)):
        embeddings += training.embed(model, samples)
    first, second = rows[fair].T
    result = verify_pairs(
        embeddings[first], embeddings[second], pairs.same[fair], pairs.folds[fair]
    )

    folds, tars = len(result.fold_accuracies), {f"{f:g}": result.roc.tar_at_far(f) for f in fars}
    summary = {"accuracy": result.accuracy, "standard_error": result.standard_error}
    report = {
        "samples": len(samples),
        "eer": result.roc.eer,
        "tar_at_far": tars,
        "pairs": {"count": len(first), "folds": folds, **summary},
    }
    lines = {
        "pair accuracy": f"{result.accuracy:.2%} +- {result.standard_error:.2%} "
        f"on {len(first):,} pairs in {folds} folds, with mirror images",
        "EER": f"{result.roc.eer:.2%}",
        **{f"TAR at FAR {far}": f"{tar:.2%}" for far, tar in tars.items()},
    }
    _print(report, lines, as_json)
