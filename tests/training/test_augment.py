import pytest
import torch

from largemargin.training._augment import augment

RAMP = torch.arange(16.0).expand(200, 1, 16, 16)


@pytest.mark.parametrize("kind", ["shift", "affine", "warp"])
def test_images_change_but_are_never_mirrored(kind):
    outputs = augment(RAMP, kind, mirror=False)

    assert (outputs.diff(dim=3) > -1e-4).all()
    assert len(outputs[:, 0, 8, 8].round().unique()) > 2


def test_shift_moves_by_whole_pixels_up_to_an_eighth():
    moved = augment(RAMP, "shift", mirror=False)[:, 0, 8, 8] - 8

    torch.testing.assert_close(moved, moved.round())
    assert moved.round().unique().tolist() == [-2, -1, 0, 1, 2]


def test_mirror_flips_about_half():
    first_column = augment(RAMP, "none", mirror=True)[:, 0, 0, 0]

    assert set(first_column.tolist()) == {0, 15}
    assert 70 < (first_column == 15).sum() < 130


@pytest.mark.parametrize(("channels", "bent"), [(1, True), (3, False)])
def test_warp_bends_only_grey_images(channels, bent):
    # An affine map keeps a ramp straight, away from the border.
    middle = augment(RAMP.expand(-1, channels, -1, -1), "warp", mirror=False)[..., 5:11, 4:12]

    assert bool(middle.diff(n=2, dim=3).abs().mean() > 1e-3) == bent
