import pytest
from toy_data import QUICK_OPTIONS, write_images

from largemargin.cli import main


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def run(images, tmp_path_factory):
    """A finished run. Tests that write to it take a copy."""
    folder = tmp_path_factory.mktemp("run")
    assert main(["train", str(images), "--out", str(folder), *QUICK_OPTIONS]) == 0
    return folder


@pytest.fixture
def succeed(capsys):
    """Run a command that must work, and return its standard output."""

    def call(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    return call


@pytest.fixture
def fail(capsys):
    """Run a command that must be refused, and return its one line of explanation."""

    def call(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        assert status not in (0, None)
        line = capsys.readouterr().err.splitlines()[-1]
        assert line.startswith("largemargin")
        return line

    return call
