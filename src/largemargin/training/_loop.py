"""The training loop: steps, logging, tests, checkpoints and interruption."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from tqdm import tqdm

from largemargin._files import write_json
from largemargin.plots import plot_features, save_figure
from largemargin.stats import Stats
from largemargin.training import _run_folder as files
from largemargin.training._checkpoints import (
    load_checkpoint,
    own_state,
    save_checkpoint,
    save_weights,
)
from largemargin.training._health import Health, TrainingFailedError
from largemargin.training._inference import evaluating, score_batches
from largemargin.training._job import Job, Stepper, StepResult
from largemargin.training._metrics import Row, append_metrics, read_metrics, rewind_metrics
from largemargin.training._processes import (
    average,
    on_first_process,
    rank,
    share_buffers,
    world_size,
)
from largemargin.training._run_folder import RunFolder

_LOG_STEPS = 25
_CHECKPOINT_SECONDS = 30.0
_SAVING_SHARE = 0.05  # A large model is saved less often, to stay within this share of the time.
_PICTURE_BATCHES = 40
_UNTESTED: dict[str, Any] = {"test_samples": 0, "test_loss": None, "test_error": None}


def fit(job: Job, folder: RunFolder, *, stop_after: int | None = None) -> dict[str, Any]:
    """Train a job to its end, from the folder's checkpoint if it has one.

    Args:
        job: The model and its recipe.
        folder: Receives metrics, checkpoints, weights, the summary and a picture of the features.
        stop_after: Pause once this many steps are finished. The run can be resumed.

    Returns:
        The content of ``summary.json``.

    Raises:
        TrainingFailedError: Training diverged, collapsed or ended near chance.
        KeyboardInterrupt: Ctrl-C or SIGTERM arrived, and a checkpoint has been written.
    """
    if stop_after is not None and stop_after < 1:
        raise ValueError(f"stop_after must be at least 1, got {stop_after}")
    with torch.random.fork_rng(devices=[]):
        loop = _Loop(job, folder)
        with _deferred_interrupts() as interrupted:
            loop.train(min(job.steps, stop_after or job.steps), interrupted)
        return loop.finish()


class _Loop:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder = job, folder
        self.stepper = Stepper(job)
        self.state = (job.model, job.optimizer, self.stepper.scaler)
        self.checkpoint, self.metrics = folder.path / files.CHECKPOINT, folder.path / files.METRICS
        self.step, self.began = 0, time.monotonic()
        self.score: Row | None = None
        if self.checkpoint.exists():
            self.step, seconds = load_checkpoint(self.checkpoint, *self.state)
            self.began -= seconds
        elif (folder.path / files.WEIGHTS).exists():
            raise FileNotFoundError(f"{folder.path} cannot resume without {files.CHECKPOINT}")
        self.saved_step, self.next_save = self.step, time.monotonic() + _CHECKPOINT_SECONDS
        on_first_process(self._rewind)
        if self.step == 0:
            self._save()
        self.health = Health(job, read_metrics(self.metrics))

    def train(self, last: int, interrupted: threading.Event) -> None:
        pending = []
        bar = tqdm(
            desc="Training",
            total=last,
            initial=self.step,
            unit="step",
            disable=rank() > 0,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every update.
        )
        shown: dict[str, str] = {}
        with bar:
            for result in self.stepper.steps(self.step, last):
                self.step = result.step
                pending.append(result)
                bar.update()
                # Several processes can only stop at a step at which they all confer.
                urgent = interrupted.is_set() and world_size() == 1
                saves = self.step == last or self.step % (self.job.checkpoint_interval or last) == 0
                if self.step % _LOG_STEPS and not (urgent or saves or self._tests()):
                    continue
                flags = [interrupted.is_set(), saves or time.monotonic() >= self.next_save]
                stop, due = average([[float(flag) for flag in flags]], self.job.device)[0]
                row = self._log(pending, save=bool(stop or due))
                pending.clear()
                shown["loss"] = f"{row['plain_loss']:.3f}"
                if "test_error" in row:
                    shown["test_error"] = f"{row['test_error']:.2%}"
                bar.set_postfix(shown, refresh=False)
                if stop:
                    raise KeyboardInterrupt(
                        f"saved step {self.saved_step}. Continue with --resume."
                    )

    def finish(self) -> dict[str, Any]:
        job, path = self.job, self.folder.path
        if job.test_batches and not (self.score and self._tests()):
            self.score = self._test()
        if self.step == job.steps and (problem := self.health.judge_result(self.score)):
            raise TrainingFailedError(f"{problem} {self.checkpoint} holds step {self.saved_step}.")
        summary = {
            "finished": self.step == job.steps,
            "steps": self.step,
            "planned_steps": job.steps,
            "classes": len(job.model.class_names),
            **(self.score or _UNTESTED),
            "seconds": round(time.monotonic() - self.began, 1),
        }
        save_weights(path / files.WEIGHTS, job.model)
        on_first_process(lambda: write_json(path / files.SUMMARY, summary))
        on_first_process(self._draw_features)
        return summary

    def _tests(self) -> bool:
        interval = self.job.test_interval or self.job.steps
        due = self.step % interval == 0 or self.step == self.job.steps
        return due and self.job.test_batches is not None

    def _test(self) -> Row:
        assert self.job.test_batches is not None
        share_buffers(self.job.model)
        return score_batches(self.job.model, self.job.test_batches())

    def _log(self, results: list[StepResult], save: bool) -> Row:
        """Check and write the steps since the last call, and return the last one's row."""
        rows = self._rows(results)
        problem = self.health.diagnose(rows)
        if save and not problem and not self._weights_are_finite():
            problem = self.health.divergence("the weights stopped being finite", rows[-1])
        if not problem and self._tests():
            self.score = self._test()
            rows[-1] |= {name: self.score[name] for name in ("test_loss", "test_error")}
        if rank() == 0:
            append_metrics(self.metrics, rows, durable=save)
        if problem:
            raise TrainingFailedError(
                f"{problem} {self.checkpoint} still holds step {self.saved_step}."
            )
        if save and not self.health.suspicious:
            self._save()
        return rows[-1]

    def _rows(self, results: list[StepResult]) -> list[Row]:
        table = [[result.loss.item(), *result.stats.tolist()] for result in results]
        rows = []
        for result, (loss, *values) in zip(results, average(table, self.job.device), strict=True):
            row = dict(Stats(*values)._asdict(), step=result.step, loss=loss, lr=result.lr)
            del row["lambda_"]  # A mean of lambdas would not match the mean strength.
            row["lambda"] = 1 / row["margin_strength"] - 1 if row["margin_strength"] else math.inf
            rows.append(row)
        return rows

    def _weights_are_finite(self) -> bool:
        finite = all(value.isfinite().all() for value in own_state(self.job.model).values())
        return average([[float(finite)]], self.job.device) == [[1]]

    def _save(self) -> None:
        start = time.monotonic()
        save_checkpoint(self.checkpoint, *self.state, self.step, start - self.began)
        wait = max(_CHECKPOINT_SECONDS, (time.monotonic() - start) / _SAVING_SHARE)
        self.saved_step, self.next_save = self.step, time.monotonic() + wait

    def _rewind(self) -> None:
        rewind_metrics(self.metrics, self.step)
        if self.step < self.job.steps:  # What a pause left would pass for the final result.
            for name in (files.SUMMARY, files.WEIGHTS):
                (self.folder.path / name).unlink(missing_ok=True)

    def _draw_features(self) -> None:
        job = self.job
        batches = job.test_batches() if job.test_batches else job.batches(0)
        features, labels = [], []
        with evaluating(job.model):
            for inputs, batch_labels in islice(batches, _PICTURE_BATCHES):
                features.append(job.model.embed(inputs.to(job.device)).float().cpu())
                labels.append(batch_labels)
        figure = plot_features(torch.cat(features), torch.cat(labels), job.model.class_names)
        save_figure(figure, self.folder.path / files.PICTURES["features"])


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, as half a step cannot be saved. A second one acts."""
    interrupted = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()

    def handle(_number: int, _frame: object) -> None:
        # torchrun repeats the terminal's signal, so there a second one is no sign of impatience.
        if interrupted.is_set() and world_size() == 1:
            raise KeyboardInterrupt
        interrupted.set()

    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
