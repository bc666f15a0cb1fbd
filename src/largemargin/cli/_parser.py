"""The command line's options. Nothing here may import torch.

An option that is not given is absent from the result, so that the defaults live with the code
that uses them.
"""

import argparse
import contextlib
import json
from typing import Any, NoReturn

_DATA = (
    "'digits'; a folder with a subfolder for each class, or of IDX files or CIFAR batches; "
    "an LMDB; a list or CSV of paths and labels; or an .npz of features and labels"
)
_DEVICE = "cpu, cuda, cuda:1 and so on (default: a GPU if there is one)"
_ANNEAL = (
    "a constant lambda, self-paced[:MINIMUM[,CAP]] or inverse:BASE,GAMMA,POWER[,MINIMUM[,START]]"
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"largemargin {version('largemargin')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="largemargin",
        description="Train, evaluate and use classifiers with a large-margin softmax head.",
        epilog="Start with: largemargin train digits --out runs/demo",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, **options: Any) -> argparse.ArgumentParser:
        description = f"{text[0].upper()}{text[1:]}."
        return commands.add_parser(name, help=text, description=description, **options)

    usage = "%(prog)s DATA --out RUN [options]"
    _add_train(command("train", "train a model and write a run folder", usage=usage))

    add = _takes_run(
        command("evaluate", "score a run on classes, seen or not, or on a .bin of pairs"), "auto"
    )
    add("--far", type=_rates, metavar="F,F", help="false accept rates (default: 0.01,0.001,0.0001)")
    add(
        "--pairs",
        metavar="FILE",
        help="also score listed pairs: LFW's format, or two paths and 1 or 0",
    )
    add("--json", dest="as_json", action="store_true", help="print JSON, with rates as fractions")

    add = _takes_run(command("predict", "write each sample's likeliest classes as CSV"), "all")
    add("--top", type=int, metavar="K", help="classes for each sample (default: 1)")
    add("--out", metavar="FILE", help="a .csv or .npz file (default: standard output)")
    add("--overwrite", action="store_true", help="replace FILE if it exists")

    add = _takes_run(command("embed", "write each sample's embedding"), "all")
    add("--out", metavar="FILE", required=True, help="an .npz or .csv file")
    add("--normalize", action="store_true", help="scale each embedding to length 1")
    add("--overwrite", action="store_true", help="replace FILE if it exists")

    _add_score(command("score", "score a list of trials by their embeddings: EER and minDCF"))

    _add_enroll(command("enroll", "add classes and photos to a gallery, or drop them"))
    _add_identify(command("identify", "write each photo's class in a gallery, if any, as CSV"))

    add = command("export", "write a run's model as ONNX, with its preprocessing").add_argument
    add("run", metavar="RUN", help="a run folder")
    add("--out", metavar="FILE", required=True, help="an .onnx file")
    add("--overwrite", action="store_true", help="replace FILE if it exists")

    add = _takes_run(command("plot", "draw a run, or a lambda schedule"), "auto", optional=True)
    add("--anneal", metavar="SCHEDULE", help=f"draw this instead of a run: {_ANNEAL}")
    add("--steps", type=int, metavar="N", help="the schedule's length (default: 10000)")
    add("--out", help="the folder for a run's pictures (default: RUN), or the schedule's file")
    add("--overwrite", action="store_true", help="replace pictures that are not the run's own")
    return parser


def _takes_run(parser: argparse.ArgumentParser, split: str, optional: bool = False) -> Any:
    add = parser.add_argument
    count: dict[str, Any] = {"nargs": "?"} if optional else {}
    add("run", metavar="RUN", help="a run folder", **count)
    add("data", metavar="DATA", help=_DATA, **count)
    add(
        "--split",
        choices=("auto", "train", "test", "all"),
        help=f"auto is DATA's test part, less what the run trained on (default: {split})",
    )
    add("--device", help=_DEVICE)
    return add


def _add_score(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("embeddings", metavar="EMBEDDINGS", help="an .npz of embeddings and names, as embed writes")
    add(
        "trials", metavar="TRIALS", help="lines of '1 enrol test', 'enrol test target' or two names"
    )
    add("--cohort", metavar="FILE", help="an .npz of other classes' embeddings, for AS-norm")
    add("--top", type=int, metavar="N", help="cohort cosines kept for each side (default: 300)")
    add("--subtract-mean", metavar="FILE", help="first subtract the mean of this .npz's embeddings")
    add("--p-target", type=float, metavar="P", help="minDCF's prior (default: 0.01)")
    add("--out", metavar="FILE", help="write the scores: CSV if FILE is a .csv, else as Kaldi does")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--json", dest="as_json", action="store_true", help="print JSON, with rates as fractions")


def _add_enroll(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help=f"{_DATA}. Without it, only count the gallery")
    add("--gallery", required=True, help="the gallery's folder, which is made if it is not there")
    add("--name", metavar="CLASS", help="the class of all of DATA, which may then be one photo")
    add("--remove", nargs="+", action="extend", metavar="NAME", help="classes or photos to drop")
    add("--device", help=_DEVICE)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--run", help="embed with this run, which a new gallery then keeps a copy of")
    add("--backbone", metavar="NAME", help="or with a pretrained model (default: DINOv2-S)")


def _add_identify(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("gallery", metavar="GALLERY", help="a folder that enroll made")
    add("data", metavar="DATA", help="a photo, a folder of them, or any other data set")
    add("--top", type=int, metavar="K", help="also list the K nearest enrolled photos")
    add("--out", metavar="FILE", help="a .csv or .npz file (default: standard output)")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--device", help=_DEVICE)
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--false-alarms",
        type=float,
        metavar="F",
        help="share of strangers that may get an answer (default: 0.05)",
    )
    add("--threshold", type=float, metavar="COSINE", help="or the lowest score that gets one")


def _add_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help=f"{_DATA}; or a Caffe solver.prototxt")
    add("--out", metavar="RUN", required=True, help="a new or empty folder for the run")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="continue the run in RUN")
    add("--overwrite", action="store_true", help="replace the run in RUN")
    add = parser.add_argument
    add("--from", dest="start_from", metavar="RUN", help="go on from this run, with DATA's classes")
    add("--stop-after", type=_count, metavar="N", help="pause after step N; --resume continues")
    add("--preset", help="an authors' recipe: paper-mnist, paper-cifar10 or paper-cifar10+")
    add("--seed", type=int, metavar="N", help="default: 0")

    add = parser.add_argument_group("margin").add_argument
    add(
        "--margin",
        type=str.lower,
        metavar="NAME",
        help="softmax, lsoftmax (default), sphereface, normface, cosface (default on a pretrained "
        "backbone), arcface, combined, adaface, magface, elasticface or sphereface2",
    )
    # torchrun takes --m for an abbreviation of its own options, even after the module's name.
    add(
        "--m",
        "-m",
        type=_value,
        help="the margin's size (lsoftmax: 4, or 2 from 1,000 classes); under torchrun write -m",
    )
    add(
        "--scale",
        type=_value,
        metavar="S",
        help="the length of features, for cosine margins (default: auto)",
    )
    add("--anneal", metavar="SCHEDULE", help=f"{_ANNEAL} (default: self-paced)")
    add(
        "--margin-option",
        type=_assignment,
        action="append",
        metavar="KEY=VALUE",
        help="any other setting of the margin, such as warmup_steps=500; repeatable",
    )
    add(
        "--rivals",
        metavar="RULE",
        help="a rule on the other classes' logits, for cosine margins: inter-top-k[:K[,PENALTY]], "
        "filter[:THRESHOLD], mv[:T] or curricular[:MOMENTUM]",
    )
    add("--bias", action="store_true", help="learn a bias for each class")
    add("--learn-scale", action="store_true", help="learn the scale, from its given value")
    add(
        "--logit-adjustment",
        type=float,
        metavar="TAU",
        help="for uneven classes: 1 predicts rare ones as readily as common ones (default: 0)",
    )
    add("--sub-centers", type=int, metavar="K", help="weight rows for each class (default: 1)")
    add("--label-smoothing", type=float, metavar="F", help="default: 0")
    add("--sample-rate", type=float, metavar="F", help="share of classes a step (default: 1)")

    model = parser.add_argument_group("model")
    add = model.add_argument
    add(
        "--backbone",
        metavar="NAME",
        help="a timm model's name, hub repository or folder (default for photos: DINOv2-S); from "
        "scratch: residual-small (default on a CPU), residual (on a GPU), small, paper-mnist or "
        "paper-cifar10; for features: residual-mlp (default), mlp or linear",
    )
    start = model.add_mutually_exclusive_group().add_argument
    start(
        "--pretrained",
        action="store_true",
        help="start from published weights, kept frozen (default for photos)",
    )
    start(
        "--from-scratch",
        dest="pretrained",
        action="store_false",
        help="start from random weights, and download nothing",
    )
    add("--fine-tune", action="store_true", help="then train the pretrained layers too")
    add("--image-size", type=_size, metavar="N|HxW", help="default: by the data or the timm model")
    add("--embedding-size", type=int, metavar="D", help="default: by the backbone")

    add = parser.add_argument_group("optimisation (defaults depend on the data)").add_argument
    add("--epochs", type=int, metavar="N", help="passes over the training samples")
    add("--steps", type=int, metavar="N", help="optimiser steps, instead of --epochs")
    add("--batch-size", type=int, metavar="N", help="over all processes")
    add("--optimizer", metavar="NAME", help="nesterov, sgd or adamw")
    add("--lr", "--learning-rate", type=float, metavar="F", help="the peak learning rate")
    add("--lr-drops", type=_steps, metavar="N,N", help="fall tenfold at these steps, not by cosine")
    add("--weight-decay", type=float, metavar="F")
    add("--augment", metavar="KIND", help="none, shift, affine, warp, turn or zoom")
    add("--mirror", action="store_true", help="also flip images; not for digits or letters")

    add = parser.add_argument_group("test data").add_argument
    add("--test-data", metavar="DATA", help="test on this data set")
    add("--test-fraction", type=float, metavar="F", help="share to hold out (default: 0.2)")
    add("--split-seed", type=int, metavar="N", help="chooses what is held out (default: 0)")

    add = parser.add_argument_group("hardware").add_argument
    add("--device", help=_DEVICE)
    add(
        "--precision",
        metavar="DTYPE",
        help="float32, bfloat16 (default where fast) or float16; for Caffe solvers, float64 too",
    )
    add("--workers", type=_count, metavar="N", help="processes that decode streamed images")
    add("--sharded", action="store_true", help="under torchrun, split the head over the processes")

    add = parser.add_argument_group("Caffe solvers").add_argument
    add("--weights", metavar="FILE", help="a .caffemodel to start from")
    add("--data", dest="solver_data", metavar="DATA", help="replaces the net's data sources")


def _value(text: str) -> Any:
    """Read a number or a truth value as one, and anything else as text."""
    for convert in (int, float, json.loads):
        with contextlib.suppress(ValueError):
            return convert(text.lower())
    return text


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key.replace("-", "_"), _value(value)


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, got {text!r}")
    return int(text)


def _steps(text: str) -> tuple[int, ...]:
    return tuple(map(_count, text.split(",")))


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    return _count(height), _count(width or height)


def _rates(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers and commas, got {text!r}") from None
