"""The commands that use a trained run, and the table of all commands."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from largemargin import training
from largemargin._files import refuse_existing
from largemargin.cli._output import check_output, format_report, write_csv, write_npz
from largemargin.cli._recognise import enroll, export, identify
from largemargin.cli._score import evaluate_packed, is_packed, score
from largemargin.cli._train import train
from largemargin.data import Samples
from largemargin.evaluation import compare_all_pairs
from largemargin.models import Model, model_id
from largemargin.plots import save_figure
from largemargin.runs import load_run
from largemargin.training import DEFAULT_FARS, MOST_PAIRED, PICTURES, RunFolder, labelled

_log = logging.getLogger(__name__)


def evaluate(
    split: str | None = None,
    far: Sequence[float] = DEFAULT_FARS,
    pairs: str | None = None,
    as_json: bool = False,
    **source: str,
) -> None:
    if is_packed(Path(source["data"])):
        if pairs or split:
            raise ValueError("a .bin file lists its own pairs, so --pairs and --split do not apply")
        evaluate_packed(fars=far, as_json=as_json, **source)
        return
    if pairs and split in (None, "auto"):  # A pairs file names its images wherever they lie.
        model, samples, split = _open(split="all", **source)
        record = RunFolder.open(source["run"]).data
    else:
        asked, record = split or "auto", None
        model, samples, split = _open(split=asked, **source)
        if asked == "auto" and split == "train":
            raise ValueError(
                f"the run was trained on every sample of {source['data']} that could be scored. "
                "Give other data, or score them anyway with --split train."
            )
    scores = training.evaluate(model, samples, fars=far, pairs=pairs, trained_on=record)
    report = {"split": split, **scores}
    print(json.dumps(report, indent=2) if as_json else format_report(report))


def predict(
    split: str = "all", top: int = 1, out: str | None = None, overwrite: bool = False, **source: str
) -> None:
    file = None if out is None else check_output(out, overwrite)
    model, samples, _ = _open(split=split, **source)
    classes, probabilities = (part.numpy() for part in training.predict(model, samples, top))
    names = np.array(model.class_names, dtype=object)[classes]
    if file and file.suffix.lower() == ".npz":
        write_npz(file, samples, predictions=names.astype(str), probabilities=probabilities)
        return
    columns = {}
    for place in range(top):
        suffix = f"_{place + 1}" if place else ""
        columns[f"prediction{suffix}"] = names[:, place]
        columns[f"probability{suffix}"] = probabilities[:, place]
    write_csv(file, samples, columns)


def embed(
    out: str, split: str = "all", normalize: bool = False, overwrite: bool = False, **source: str
) -> None:
    file = check_output(out, overwrite)
    model, samples, _ = _open(split=split, **source)
    embeddings = training.embed(model, samples)
    if normalize:
        embeddings = torch.nn.functional.normalize(embeddings)
    if file.suffix.lower() == ".npz":
        write_npz(file, samples, embeddings=embeddings.numpy(), model=model_id(model))
    else:
        write_csv(file, samples, {f"e{i}": column for i, column in enumerate(embeddings.numpy().T)})


def plot(
    run: str | None = None,
    anneal: str | None = None,
    steps: int | None = None,
    out: str | None = None,
    overwrite: bool = False,
    **source: str,
) -> None:
    if anneal is not None and run is None:
        file, length = Path(out or "lambda.png"), {} if steps is None else {"steps": steps}
        refuse_existing(file, overwrite)
        _save(training.plot_schedule(training.parse_anneal(anneal), **length), file)
    elif run is not None and anneal is None and steps is None:
        record = RunFolder.open(run).data or {}
        own = record.get("test_path") or record.get("path")
        files = _picture_files(Path(run), Path(out or run), own, source, overwrite)
        if "data" not in source and own is not None and (own == "digits" or Path(own).exists()):
            source["data"] = own
        _plot_run(run, files, source)
    else:
        raise ValueError("give either RUN, or --anneal and --steps")


def _picture_files(
    run: Path, folder: Path, own_data: str | None, source: dict[str, str], overwrite: bool
) -> dict[str, Path]:
    """Return where each picture goes. Only a run's pictures of its own test part are redrawn."""
    files = {name: folder / file for name, file in PICTURES.items()}
    guarded = list(files)
    if folder.resolve() == run.resolve():
        data, split = source.get("data", own_data), source.get("split", "auto")
        other = data is not None and own_data not in (data, str(Path(data).resolve()))
        marks = [Path(str(data)).resolve().stem] * other + [split] * (split not in ("auto", "test"))
        guarded = [name for name in files if marks and name != "curves"]
        files |= {name: files[name].with_stem("-".join([name, *marks])) for name in guarded}
    for name in guarded:
        refuse_existing(files[name], overwrite)
    return files


def _plot_run(run: str, files: dict[str, Path], source: dict[str, str]) -> None:
    curves = training.plot_curves(run)
    if "data" not in source:
        _save(curves, files["curves"])
        _log.warning("Give DATA to draw the features, their angles and the ROC too.")
        return
    model, samples, _ = _open(run, **source)
    samples = labelled(samples)
    if len(samples) > MOST_PAIRED:
        raise ValueError(f"plot compares at most {MOST_PAIRED:,} samples, got {len(samples):,}")
    embeddings, labels = training.embed(model, samples), torch.from_numpy(samples.labels)
    _save(curves, files["curves"])
    _save(training.plot_features(embeddings, labels, samples.class_names), files["features"])
    roc = compare_all_pairs(embeddings, labels).roc
    _save(training.plot_angles(roc), files["angles"])
    _save(training.plot_roc(roc), files["roc"])


def _save(figure: Any, path: str | Path) -> None:
    save_figure(figure, path)
    print(f"Wrote {path}")


def _open(
    run: str, data: str, split: str = "auto", device: str = "auto"
) -> tuple[Model, Samples, str]:
    """Return a run's model, the samples to give it, and which split they are."""
    model = load_run(run, device)
    return model, *training.load_samples(data, split, trained_on=RunFolder.open(run).data)


COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command
    for command in (train, evaluate, predict, embed, enroll, identify, export, score, plot)
}
