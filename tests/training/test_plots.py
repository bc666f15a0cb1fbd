import numpy as np
import pytest
import torch

from largemargin import InverseDecay, SelfPaced
from largemargin.evaluation import compare_all_pairs
from largemargin.plots import save_figure
from largemargin.training import plot_angles, plot_features, plot_roc, plot_schedule


@pytest.mark.parametrize(
    ("anneal", "first", "last"),
    [(InverseDecay(1000, 1, 1), 500, 1000 / 101), (0, 0, 0), (SelfPaced(3), np.inf, 3)],
)
def test_schedule_is_drawn_from_its_first_value_to_its_last(anneal, first, last):
    lambdas = plot_schedule(anneal, steps=100).axes[0].lines[0].get_ydata()

    assert (lambdas[0], lambdas[-1]) == pytest.approx((first, last))


def test_two_dimensions_are_drawn_as_they_are_and_names_stay_text(tmp_path):
    points, names = torch.randn(6, 2), [r"$\bad{$", "_hidden", "猫"]

    figure = plot_features(points, torch.arange(6) % 3, names)
    save_figure(figure, tmp_path / "features.png")

    np.testing.assert_allclose(figure.axes[0].collections[1].get_offsets(), points[1::3])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names


def test_projection_keeps_classes_apart():
    labels = torch.arange(40) % 2
    figure = plot_features(10 * torch.eye(5)[labels] + torch.randn(40, 5), labels, ["a", "b"])

    first, second = (np.asarray(dots.get_offsets()) for dots in figure.axes[0].collections)
    assert np.linalg.norm(first.mean(0) - second.mean(0)) > 2 * first.std(0).max()


def test_angles_are_in_degrees_and_the_roc_marks_the_eer():
    embeddings = torch.tensor([[1.0, 0], [1, 0.01], [-0.02, 1], [-0.02, 1]])
    roc = compare_all_pairs(embeddings, [0, 0, 1, 1]).roc

    same, different = (patch.get_data() for patch in plot_angles(roc).axes[0].patches)

    assert same.edges[same.values.argmax()] == 0
    assert different.edges[different.values.argmax()] == pytest.approx(90)
    assert "0.00%" in plot_roc(roc).axes[0].get_legend().get_texts()[0].get_text()
