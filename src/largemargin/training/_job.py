"""What the training loop is given, and how it takes one step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from largemargin.models import Model
from largemargin.training._processes import rank, world_size

Batch = tuple[Tensor, Tensor]


@dataclass
class Job:
    """A model, and the recipe by which :func:`fit` trains it.

    Attributes:
        model: What is trained, tested and saved.
        optimizer: Over the model's parameters. Its state must be tensors.
        steps: Optimiser steps in all.
        batches: Given the number of finished steps, yields ``(inputs, labels)`` from there on.
            It may draw on torch's global generator, which is reseeded for every step.
        learning_rate: Given the number of finished steps, returns the next one's rate. A
            parameter group's ``lr_mult``, if it has one, multiplies it.
        objective: Returns the loss of ``(inputs, labels)``; by default ``model``. It must use the
            model's parameters and head, and may add augmentation or rescale the loss.
        test_batches: Yields the test set as raw ``(inputs, labels)``.
        test_interval: Steps between tests; 0 tests only at the end.
        checkpoint_interval: Steps between checkpoints, beside those written every 30 seconds.
        accumulate: Batches whose gradients are averaged for each step.
        seed: Seeds every step's random numbers.
        device: Where to train.
        precision: ``"float32"``, or autocast to ``"bfloat16"`` or ``"float16"``.
    """

    model: Model
    optimizer: Optimizer
    steps: int
    batches: Callable[[int], Iterator[Batch]]
    learning_rate: Callable[[int], float]
    objective: nn.Module | None = None
    test_batches: Callable[[], Iterable[Batch]] | None = None
    test_interval: int = 0
    checkpoint_interval: int = 0
    accumulate: int = 1
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "float32"


class StepResult(NamedTuple):
    """What a step leaves to be logged. Reading the tensors would make a GPU wait."""

    step: int
    lr: float
    loss: Tensor
    stats: Tensor


class Stepper:
    """Runs a job's steps, each from random numbers that depend only on the seed and the step."""

    def __init__(self, job: Job) -> None:
        self._job = job
        job.model.to(job.device)
        self._objective = (job.model if job.objective is None else job.objective).to(job.device)
        if world_size() > 1:
            self._objective = DistributedDataParallel(self._objective)
        self.scaler = GradScaler(job.device.type, enabled=job.precision == "float16")

    def steps(self, first: int, last: int) -> Iterator[StepResult]:
        """Train from ``first`` finished steps until there are ``last``."""
        job = self._job
        batches = job.batches(first)
        self._objective.train()
        for step in range(first, last):
            self._reseed(step)
            lr = job.learning_rate(step)
            for group in job.optimizer.param_groups:
                group["lr"] = lr * group.get("lr_mult", 1)
            job.optimizer.zero_grad()
            losses = [self._backward(*next(batches)) for _ in range(job.accumulate)]
            self.scaler.step(job.optimizer)
            self.scaler.update()
            yield StepResult(
                step + 1, lr, sum(losses[1:], losses[0]), job.model.head.stats_tensor()
            )

    def _backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        job = self._job
        inputs, labels = (tensor.to(job.device, non_blocking=True) for tensor in (inputs, labels))
        dtype = getattr(torch, job.precision)
        with nullcontext() if dtype == torch.float32 else torch.autocast(job.device.type, dtype):
            loss = self._objective(inputs, labels) / job.accumulate
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _reseed(self, step: int) -> None:
        seed = int(np.random.SeedSequence([self._job.seed, rank(), step]).generate_state(1)[0])
        # torch.manual_seed would visit every back end, at many times the cost.
        torch.default_generator.manual_seed(seed)
        if self._job.device.type != "cpu":
            torch.get_device_module(self._job.device).manual_seed(seed)
