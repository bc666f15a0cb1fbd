"""A run folder has one writer, and changes only once a command can go on."""

import os
import shutil
import signal
import subprocess
import sys
from multiprocessing import active_children

import pytest
from safetensors.torch import load_file
from toy_data import QUICK

from largemargin.data import load_batches, load_samples, ordered_rows
from largemargin.training import RunFolder, Settings, _job, _loop, resume, train

pytestmark = pytest.mark.usefixtures("no_picture")
SETTINGS = Settings(**QUICK)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def paused(features, tmp_path_factory):
    run = tmp_path_factory.mktemp("paused")
    train(features, run, SETTINGS, stop_after=3)
    return run


@pytest.fixture
def run(paused, tmp_path):
    return shutil.copytree(paused, tmp_path / "run")


@pytest.mark.skipif(sys.platform == "win32", reason="the other process uses fcntl")
def test_a_second_writer_is_refused_until_the_first_is_dead(features, run):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'w'); fcntl.lockf(f, 2); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", hold, run / ".lock"], **pipes) as first:
        first.stdout.readline()
        before = contents(run)
        with pytest.raises(FileExistsError, match="still training"):
            resume(RunFolder.open(run))
        with pytest.raises(FileExistsError, match="still training"):
            train(features, run, SETTINGS, overwrite=True)
        assert contents(run) == before
        first.kill()

    assert resume(RunFolder.open(run))["finished"]
    assert not (run / ".lock").exists()


def test_training_holds_the_lock(run, monkeypatch):
    monkeypatch.setattr(_loop._Loop, "finish", lambda loop: resume(RunFolder.open(run)))

    with pytest.raises(FileExistsError, match="still training"):
        resume(RunFolder.open(run))


def test_a_run_that_was_replaced_meanwhile_is_not_resumed(features, run):
    folder = RunFolder.open(run)
    train(features, run, Settings(**QUICK, seed=1), overwrite=True, stop_after=1)

    with pytest.raises(FileExistsError, match="has replaced the run"):
        resume(folder)


def test_nothing_changes_if_the_first_step_fails(features, paused, run, tmp_path, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(_job.Stepper, "_backward", run_out_of_memory)

    for command in (
        lambda: resume(RunFolder.open(run)),
        lambda: train(features, run, SETTINGS, overwrite=True),
        lambda: train(features, tmp_path / "new" / "run", SETTINGS),
    ):
        with pytest.raises(MemoryError):
            command()

    assert contents(run) == contents(paused)
    assert not (tmp_path / "new").exists()


def test_only_the_runs_own_temporary_files_are_swept(paused, run):
    (run / ".partial-checkpoint.safetensors-x1").mkdir()
    (run / ".partial-checkpoint.safetensors-x1" / ".tmp123456").touch()
    (run / ".partial-summary.json").touch()
    (run / ".partial-notes.txt").touch()

    resume(RunFolder.open(run))

    assert set(contents(run)) == {*contents(paused), "mistakes.html", ".partial-notes.txt"}


def test_a_run_without_its_digests_still_checks_its_data(features, run):
    (run / "samples.safetensors").unlink()

    with pytest.raises(ValueError, match="does not record which samples"):
        load_samples(features, trained_on=RunFolder.open(run).data)
    assert resume(RunFolder.open(run))["finished"]


def test_a_repeated_signal_during_a_test_saves_before_the_test_ends(
    features, tmp_path, monkeypatch
):
    score, saved = _loop.score_batches, []

    def interrupted(model, batches):
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
        batches = list(batches)
        saved.append(int(load_file(tmp_path / "checkpoint.safetensors")["progress/step"]))
        return score(model, batches)

    monkeypatch.setattr(_loop, "score_batches", interrupted)

    with pytest.raises(KeyboardInterrupt, match="saved step 8"):
        train(features, tmp_path, SETTINGS)
    assert saved == [8]


@pytest.mark.skipif(sys.platform == "win32", reason="there any signal ends a process")
def test_workers_leave_signals_to_their_parent_and_end_with_their_batches(images):
    samples, _ = load_samples(images)
    image_format, others = samples.natural_format(), set(active_children())
    batches = load_batches(samples, image_format, ordered_rows(30, image_format) * 9, workers=1)
    next(batches)
    (worker,) = set(active_children()) - others

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        os.kill(worker.pid, number)

    assert len(list(batches)) == 8
    assert worker.exitcode == 0
