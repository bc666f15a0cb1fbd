import pytest
from toy_data import write_features, write_images


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def features(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("features") / "features.npz")


@pytest.fixture
def no_picture(monkeypatch):
    """Drawing takes longer than a toy run."""
    monkeypatch.setattr("largemargin.training._loop._Loop._draw_features", lambda self: None)
