"""``python -m benchmarks.photos PART [DATA] [RUN]``: the figures of docs/photos.md."""

import argparse
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch


def script(data: Path) -> None:
    """What a user would write: frozen DINOv2-S and logistic regression."""
    import timm
    from sklearn.linear_model import LogisticRegression
    from torchvision.datasets import ImageFolder

    name = "vit_small_patch14_dinov2.lvd142m"
    net = timm.create_model(name, pretrained=True, num_classes=0, img_size=224).eval()
    config = timm.data.resolve_model_data_config(net) | {"input_size": (3, 224, 224)}

    def features(part: str) -> tuple[np.ndarray, list[int]]:
        photos = ImageFolder(data / part, timm.data.create_transform(**config))
        with torch.inference_mode():
            rows = [net(batch) for batch, _ in torch.utils.data.DataLoader(photos, 16)]
        return torch.cat(rows).numpy(), photos.targets

    fitted = LogisticRegression(max_iter=2000).fit(*features("train"))
    print(f"{fitted.score(*features('test')):.2%} right")


def unseen(data: Path, run: Path) -> None:
    """Verify and identify other classes, with a random third left out of the gallery."""
    from largemargin import load_run
    from largemargin.data import load_samples
    from largemargin.evaluation import eer
    from largemargin.gallery import Gallery
    from largemargin.training import embed

    model = load_run(run)
    parts = [load_samples(data / "unseen" / part, "all")[0] for part in ("gallery", "queries")]
    enrolled, queries = (embed(model, part) for part in parts)
    labels, wanted = (part.label_names.astype(str) for part in parts)
    print(f"EER {eer(torch.cat([enrolled, queries]), np.r_[labels, wanted]):.2%}")
    classes = np.unique(labels)
    results: dict[float, list[tuple[float, float]]] = {0.05: [], 0.1: [], 0.2: []}
    with tempfile.TemporaryDirectory() as folder:
        gallery = Gallery.create(folder, enrolled.shape[1])
        gallery.add(enrolled, labels)
        print(f"Own class first {np.mean(gallery.search(queries).classes == wanted):.2%}")
        for seed in range(100):
            left_out = np.random.RandomState(seed).permutation(classes)[: len(classes) // 3]
            gallery.add(enrolled, labels)
            gallery.remove(left_out)
            strange = np.isin(wanted, left_out)
            for share, rows in results.items():
                answers = gallery.search(queries, false_alarms=share).predictions
                rows.append(
                    (np.mean(answers[strange] != ""), np.mean((answers == wanted)[~strange]))
                )
    for share, rows in results.items():
        accepted, found = np.array(rows).T
        print(
            f"--false-alarms {share}: {accepted.mean():.1%} of strangers accepted (over 10% in "
            f"{(accepted > 0.1).sum()} of 100 draws), {found.mean():.1%} of the others found"
        )


def swaps(data: Path) -> None:
    """Move ten training photos to other classes, and count them among the page's first twenty."""
    from largemargin.training import Settings, train

    for seed in range(5):
        with tempfile.TemporaryDirectory() as folder:
            photos = shutil.copytree(data / "train", Path(folder, "photos"))
            files, rng = sorted(photos.glob("*/*")), np.random.RandomState(seed)
            for number, row in enumerate(rng.choice(len(files), 10, replace=False)):
                others = sorted(set(photos.iterdir()) - {files[row].parent})
                files[row].rename(others[rng.randint(len(others))] / f"swapped{number}.jpg")
            train(photos, Path(folder, "run"), Settings(test_fraction=0))
            page = Path(folder, "run/mistakes.html").read_text("utf-8")
            first = re.findall("<li>.*", page.split("<h2>Probably mislabelled")[1])[:20]
            print(f"{sum('/swapped' in item for item in first)} of 10")


def million() -> None:
    """Search a million vectors, and compare with their matrix product alone."""
    from largemargin.gallery import Gallery

    vectors, queries = torch.randn(10**6, 384), torch.randn(1000, 384)
    for per_class in (1, 5):
        with tempfile.TemporaryDirectory() as folder:
            gallery, start = Gallery.create(folder, 384), time.process_time()
            gallery.add(vectors, np.arange(len(vectors)) // per_class)
            print(f"{per_class} a class: enrol {time.process_time() - start:.1f} CPU s")
            for top in (0, 5):
                start = time.process_time()
                gallery.search(queries, top=top)
                print(f"  search, top {top}: {time.process_time() - start:.1f} CPU s")
    scores, start = torch.empty(len(queries), 4000), time.process_time()
    for block in vectors.split(4000):
        torch.mm(queries, block.T, out=scores)
    print(f"The product: {time.process_time() - start:.1f} CPU s")


def main() -> None:
    parts = {part.__name__: part for part in (script, unseen, swaps, million)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photos", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", nargs="*", type=Path)
    options = parser.parse_args()
    parts[options.part](*options.paths)


if __name__ == "__main__":
    main()
