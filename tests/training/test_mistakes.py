import shutil
from html.parser import HTMLParser

import pytest
import torch
from toy_photos import write_backbone, write_photos

from largemargin.plots import plot_features
from largemargin.training import Settings, train

AWKWARD = "<img src=x onerror=alert(1)>&amp;"


class Page(HTMLParser):
    """Each section's findings, as lists of their texts, and every tag's attributes."""

    def __init__(self, file):
        super().__init__()
        self.sections, self.tags, self.item = [], [], None
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self.sections.append([])
        elif tag == "li":
            self.sections[-1].append(item := [])
            self.item = item

    def handle_endtag(self, tag):
        self.item = None if tag == "li" else self.item

    def handle_data(self, text):
        if self.item is not None:
            self.item.append(text)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("mistakes")
    for seed, part in enumerate(("train", "test")):
        folder = write_photos(root / "data" / part, count=8, seed=seed)
        (folder / "blue").rename(folder / AWKWARD)
        (folder / "green/green0.png").rename(folder / "red/stray.png")
    shutil.copy(root / "data/train/red/red1.png", root / "data/train/red/copy.png")
    (root / "data/train/red/red2.png").rename(root / "data/train" / AWKWARD / "lost.png")
    backbone = str(write_backbone(root / "backbone"))
    train(root / "data", root / "run", Settings(backbone=backbone, steps=5))
    return Page(root / "run/mistakes.html")


def test_the_page_lists_what_is_wrong(page):
    confusions, errors, suspects, copies = page.sections

    assert confusions[0][:2] == ["red", "green"]
    assert errors[0][:3] == ["red", "test/red/stray.png", "green"]
    assert {tuple(finding[:3]) for finding in suspects} == {
        ("red", "train/red/stray.png", "green"),
        (AWKWARD, f"train/{AWKWARD}/lost.png", "red"),
    }
    assert copies[0][1::2] == ["train/red/copy.png", "train/red/red1.png"]


def test_the_page_holds_its_pictures_and_nothing_else_that_loads(page):
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]

    assert len(sources) == 2 * sum(map(len, page.sections))
    assert all(source.startswith("data:image/jpeg") for source in sources)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}


def test_the_picture_shows_the_classes_that_overlap():
    angles = torch.arange(30) * 0.2
    angles[[17, 28]] = angles[[16, 27]] + 0.005
    labels = torch.arange(30).repeat(10)
    turned = angles[labels] + 0.01 * torch.randn(300)

    figure = plot_features(
        torch.stack((turned.cos(), turned.sin()), 1), labels, [*map(str, range(30))]
    )

    assert {text.get_text() for text in figure.legends[0].texts[:4]} == {"16", "17", "27", "28"}
