"""The training loop: steps, logging, tests, checkpoints and interruption."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch

from largemargin._files import write_json
from largemargin._progress import progress
from largemargin._signals import handling_stops
from largemargin.plots import plot_features, save_figure
from largemargin.stats import Stats
from largemargin.training import _run_folder as files
from largemargin.training._checkpoints import (
    checkpoint_tensors,
    load_checkpoint,
    own_state,
    save_tensors,
    save_weights,
    set_aside,
)
from largemargin.training._health import Health, TrainingFailedError
from largemargin.training._inference import evaluating, score_batches
from largemargin.training._job import Batch, Job, Stepper, StepResult
from largemargin.training._metrics import (
    Row,
    append_metrics,
    metrics_until,
    replace_last_row,
    rewind_metrics,
)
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
_PICTURE_BATCHES, _PICTURE_VALUES = 40, 2**25
_REPEAT_SECONDS = 1.0
_UNTESTED: dict[str, Any] = {"test_samples": 0, "test_loss": None, "test_error": None}


def fit(job: Job, folder: RunFolder, *, stop_after: int | None = None) -> dict[str, Any]:
    """Train a job to its end, from the folder's checkpoint if it has one.

    Args:
        job: The model and its recipe.
        folder: Receives metrics, checkpoints, weights, the summary and a picture of the features.
            Nothing in it changes until a step has succeeded.
        stop_after: Pause once this many steps are finished. The run can be resumed.

    Returns:
        The content of ``summary.json``.

    Raises:
        TrainingFailedError: Training diverged, collapsed or ended near chance.
        FileExistsError: Another command is writing to the folder.
        KeyboardInterrupt: Ctrl-C or SIGTERM arrived, and a checkpoint has been written.
    """
    if stop_after is not None and stop_after < 1:
        raise ValueError(f"stop_after must be at least 1, got {stop_after}")
    with files.writing(folder), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        loop = _Loop(job, folder, stack)
        with _deferred_interrupts(loop.interrupted):
            loop.train(min(job.steps, stop_after or job.steps))
        return loop.finish()


class _Loop:
    def __init__(self, job: Job, folder: RunFolder, stack: ExitStack) -> None:
        self.job, self.folder = job, folder
        self.stepper = Stepper(job)
        self.state = (job.model, job.optimizer, self.stepper.scaler)
        self.checkpoint, self.metrics = folder.path / files.CHECKPOINT, folder.path / files.METRICS
        self.step, self.began = 0, time.monotonic()
        self.score: Row | None = None
        self.interrupted = threading.Event()
        self.save_start: Callable[[], None] | None = None
        if not files.is_planned(folder) and self.checkpoint.exists():
            self.step, seconds = load_checkpoint(self.checkpoint, *self.state)
            self.began -= seconds
        elif not files.is_planned(folder) and (folder.path / files.WEIGHTS).exists():
            raise FileNotFoundError(f"{folder.path} cannot resume without {files.CHECKPOINT}")
        else:
            start = checkpoint_tensors(*self.state, 0, 0.0)
            self.save_start = stack.enter_context(set_aside(self.checkpoint, start))
        self.saved_step, self.next_save = self.step, time.monotonic() + _CHECKPOINT_SECONDS
        self.health = Health(job, metrics_until(self.metrics, self.step))

    def train(self, last: int) -> None:
        pending, interrupted, first = [], self.interrupted, self.step
        if first >= last:
            self._begin()
        shown: dict[str, str] = {}
        with progress("Training", max(last, first), "step", initial=first, delay=0) as bar:
            for result in self.stepper.steps(first, last):
                if self.step == first:
                    self._begin()
                self.step = result.step
                pending.append(result)
                if not interrupted.is_set():  # The signal may have ended whoever reads the bar.
                    bar.update()
                # Several processes can only stop at a step at which they all confer.
                alone = world_size() == 1
                urgent = interrupted.is_set() and alone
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
                if stop or (alone and interrupted.is_set() and self.saved_step == self.step):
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

    def _test(self, *, saves: bool = False) -> Row:
        """With ``saves``, a signal need not wait for the test's end to get its checkpoint."""
        assert self.job.test_batches is not None
        share_buffers(self.job.model)

        def watched(batches: Iterable[Batch]) -> Iterator[Batch]:
            with progress("Testing", None) as bar:
                for batch in batches:
                    if not self.interrupted.is_set():
                        bar.update(len(batch[1]))
                    elif saves and self.saved_step < self.step and self._weights_are_finite():
                        self._save()
                    yield batch

        return score_batches(self.job.model, watched(self.job.test_batches()))

    def _log(self, results: list[StepResult], save: bool) -> Row:
        """Check and write the steps since the last call, and return the last one's row."""
        rows = self._rows(results)
        problem = self.health.diagnose(rows)
        if save and not problem and not self._weights_are_finite():
            problem = self.health.divergence("the weights stopped being finite", rows[-1])
        tests = not problem and self._tests()
        if rank() == 0:
            append_metrics(self.metrics, rows, durable=save or tests)
        if tests:
            self.score = self._test(saves=world_size() == 1 and not self.health.suspicious)
            rows[-1] |= {name: self.score[name] for name in ("test_loss", "test_error")}
            if rank() == 0:
                replace_last_row(self.metrics, rows[-1])
        if problem:
            raise TrainingFailedError(
                f"{problem} {self.checkpoint} still holds step {self.saved_step}."
            )
        if save and not self.health.suspicious and self.saved_step < self.step:
            self._save()
        return rows[-1]

    def _rows(self, results: list[StepResult]) -> list[Row]:
        table = [[result.loss.item(), *result.stats.tolist()] for result in results]
        rows = []
        for result, (loss, *values) in zip(results, average(table, self.job.device), strict=True):
            row = dict(Stats(*values)._asdict(), step=result.step, loss=loss, lr=result.lr)
            del row["lambda_"]  # A mean of lambdas would not match the mean strength.
            del row["accuracy"]  # Resumed runs append to a file with fixed columns.
            row["lambda"] = 1 / row["margin_strength"] - 1 if row["margin_strength"] else math.inf
            rows.append(row)
        return rows

    def _weights_are_finite(self) -> bool:
        # By their extremes, as `isfinite` would make copies of the head.
        values = (x for x in own_state(self.job.model).values() if x.numel())
        finite = all(math.isfinite(bound) for x in values for bound in torch.aminmax(x))
        return average([[float(finite)]], self.job.device) == [[1]]

    def _save(self) -> None:
        start = time.monotonic()
        tensors = checkpoint_tensors(*self.state, self.step, start - self.began)
        save_tensors(self.checkpoint, tensors)
        wait = max(_CHECKPOINT_SECONDS, (time.monotonic() - start) / _SAVING_SHARE)
        self.saved_step, self.next_save = self.step, time.monotonic() + wait

    def _begin(self) -> None:
        files.begin(self.folder)
        on_first_process(self._rewind)
        if self.save_start is not None:
            self.save_start()

    def _rewind(self) -> None:
        rewind_metrics(self.metrics, self.step)
        if self.step < self.job.steps:  # What a pause left would pass for the final result.
            for name in (files.SUMMARY, files.WEIGHTS):
                (self.folder.path / name).unlink(missing_ok=True)

    def _draw_features(self) -> None:
        job = self.job
        batches = job.test_batches() if job.test_batches else job.batches(0)
        features, labels, values = [], [], 0
        with evaluating(job.model):
            for inputs, batch_labels in islice(batches, _PICTURE_BATCHES):
                features.append(job.model.embed(inputs.to(job.device)).float().cpu())
                labels.append(batch_labels)
                if (values := values + inputs.numel()) > _PICTURE_VALUES:
                    break
        figure = plot_features(torch.cat(features), torch.cat(labels), job.model.class_names)
        save_figure(figure, self.folder.path / files.PICTURES["features"])


@contextmanager
def _deferred_interrupts(interrupted: threading.Event) -> Iterator[None]:
    """Turn the signals that end a job into a flag, as half a step cannot be saved."""
    first = math.inf

    def handle(number: int) -> None:
        nonlocal first
        # Launchers pass on a signal that arrived already. Only a later Ctrl-C is impatience.
        again = number == signal.SIGINT and time.monotonic() - first > _REPEAT_SECONDS
        if again and world_size() == 1:
            raise KeyboardInterrupt
        first = min(first, time.monotonic())
        interrupted.set()

    with handling_stops(handle):
        yield
