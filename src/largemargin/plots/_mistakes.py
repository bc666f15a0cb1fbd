"""The page of a run's mistakes: one HTML file, with its pictures inside and no script."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from largemargin._files import replacing

_STYLE = """
:root { color-scheme: light dark; --line: #8884;
        --soft: color-mix(in srgb, CanvasText 65%, Canvas) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin: 2.2rem 0 0 } h1, li, td { overflow-wrap: anywhere }
p { color: var(--soft); margin: .3rem 0 1rem } nav a { margin-right: 1.2rem }
ol { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: .8rem;
     list-style: none; padding: 0 }
li { border: 1px solid var(--line); border-radius: 6px; padding: .6rem }
li > div { display: flex; gap: .6rem; margin-bottom: .4rem }
figure { flex: 1 1 0; margin: 0; min-width: 0; font-size: 13px }
img { display: block; width: 100%; aspect-ratio: 1; object-fit: contain; background: var(--line);
      border-radius: 3px; margin-bottom: .3rem }
small { display: block; color: var(--soft); font-size: 11px }
"""


class Picture(NamedTuple):
    """A sample on the page: ``uint8`` pixels ``(C, H, W)`` if it has any, its class and name."""

    pixels: np.ndarray | None
    label: str
    name: str


class Finding(NamedTuple):
    """Samples side by side, and a remark on them."""

    pictures: Sequence[Picture]
    remark: str


class Section(NamedTuple):
    """Findings of one kind, the gravest first, under a title and a line of explanation."""

    title: str
    explanation: str
    findings: Sequence[Finding]


def save_mistakes(path: Path, title: str, summary: str, sections: Sequence[Section]) -> None:
    """Write the page. Every string is shown as text, whatever it holds."""
    links = "".join(
        f'<a href="#part-{i}">{escape(section.title)}</a>' for i, section in enumerate(sections)
    )
    body = "\n".join(_section(i, section) for i, section in enumerate(sections))
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<p>{escape(summary)}</p>
<nav>{links}</nav>
{body}
</html>
"""
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def _section(index: int, section: Section) -> str:
    items = "\n".join(
        f"<li><div>{''.join(map(_figure, pictures))}</div>{escape(remark)}</li>"
        for pictures, remark in section.findings
    )
    return (
        f'<section id="part-{index}"><h2>{escape(section.title)}</h2>'
        f"<p>{escape(section.explanation)}</p>\n"
        f"{f'<ol>{items}</ol>' if items else 'None found.'}</section>"
    )


def _figure(picture: Picture) -> str:
    image = ""
    if picture.pixels is not None:
        planes, file = picture.pixels, io.BytesIO()
        shown = Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
        shown.save(file, "JPEG", quality=85)
        content = base64.b64encode(file.getvalue()).decode()
        image = f'<img alt="" src="data:image/jpeg;base64,{content}">'
    name = f"<small>{escape(picture.name)}</small>" if picture.name else ""
    return f"<figure>{image}<figcaption><b>{escape(picture.label)}</b>{name}</figcaption></figure>"
