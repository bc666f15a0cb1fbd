"""What the folders on an image's path mean: which names its part, and which its class."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from largemargin.data._parts import (
    OTHER,
    TRAIN,
    WHOLE,
    is_container,
    is_part,
    is_side,
    part_name,
    part_of,
)

Folder = tuple[str, ...]

_COVER = re.compile(
    r"(folder|cover|thumb(nail)?|preview|poster|banner|icon|logo|albumart.*)\.\w+", re.IGNORECASE
)


class Place(NamedTuple):
    """The part that a folder lies in, and which step of its path names that part."""

    part: str
    depth: int


def find_parts(folders: Collection[Folder]) -> dict[Folder, Place]:
    """Return the place of each folder of images that lies in a part."""
    children = _children(folders)
    named = [
        (*parent, name)
        for parent, names in children.items()
        for name in names
        if part_of(name) and not any(map(is_part, parent))
    ]
    peers = defaultdict(list)
    for folder in named:
        peers[folder[:-1]].append(folder)
    # Among vehicles train/ is a class: it holds only images, and few neighbours are parts.
    likely = [
        folder
        for folder in named
        if folder in children or 2 * len(peers[folder[:-1]]) > len(children[folder[:-1]])
    ]
    parts_by_rest = defaultdict(set)
    for folder in likely:
        parts_by_rest[_rest(folder)].add(part_of(folder[-1]))

    def is_one(folder: Folder) -> bool:
        parent, parts = folder[:-1], parts_by_rest[_rest(folder)]
        if _rest(folder) and any(
            is_part(p[-1]) and _part(p) == _part(folder) for p in peers[parent]
        ):
            return False  # As train_masks/ beside train/.
        if len(parts) > 1:
            return True
        alone = all(len(children[folder[:depth]]) == 1 for depth in range(len(parent)))
        only_parts = len(peers[parent]) == len(children[parent])
        if _rest(folder):
            return folder in children and only_parts and len(set(map(_part, peers[parent]))) > 1
        return folder in children and alone and (only_parts or _part(folder) == TRAIN)

    chosen = set(filter(is_one, likely))
    parents = {folder[:-1] for folder in chosen}
    chosen |= {folder for folder in named if folder[:-1] in parents and is_part(folder[-1])}
    places = {}
    for folder in folders:
        depth = next((i for i in range(len(folder)) if folder[: i + 1] in chosen), None)
        if depth is not None:
            places[folder] = Place(_part(folder[: depth + 1]), depth)
    return places


def interpret(images: Mapping[Folder, Sequence[str]], top: str) -> dict[Folder, tuple[str, str]]:
    """Return the part and the class of each folder of ``images``; no class is ``""``.

    ``top`` is the name of the folder that holds them all.
    """
    places = find_parts(images)
    members: dict[str, list[Folder]] = defaultdict(list)
    for folder in images:
        members[places[folder].part if folder in places else OTHER if places else WHOLE].append(
            folder
        )

    def outer(folder: Folder) -> Folder:
        """The folders above the part's, which may be classes, as in cat/train/ or cat_train/."""
        depth = places[folder].depth
        return (*folder[:depth], *filter(None, [_rest(folder[: depth + 1])]))

    first = members.get(TRAIN) or list(places)
    outers = list({outer(folder) for folder in first})
    shared = len(list(takewhile(lambda steps: len(set(steps)) == 1, zip(*outers, strict=False))))
    meanings: dict[Folder, tuple[str, str]] = {}
    for part, folders in members.items():
        inner = {folder: folder for folder in folders}
        for folder in folders if part not in (WHOLE, OTHER) else ():
            above = outer(folder)[shared:] if len(outers) > 1 else ()
            inner[folder] = (*above, *folder[places[folder].depth + 1 :])
        tree = {inner[folder]: images[folder] for folder in folders}
        classes = _classes(tree, top if part == WHOLE else None)
        meanings |= {folder: (part, classes[inner[folder]]) for folder in folders}
    return meanings


def _classes(images: Mapping[Folder, Sequence[str]], top: str | None) -> dict[Folder, str]:
    """Name each folder's class: the first folder on its path that holds images, strays aside."""
    children = _children(images)
    # A person's folder may hold a portrait beside its sessions, but then so do its neighbours.
    among_groups = {
        parent: 2 * sum((*parent, name) in images for name in names) <= len(names)
        or len(names) == 1
        for parent, names in children.items()
    }

    def is_stray(folder: Folder) -> bool:
        if folder not in children:
            return False
        if all(map(_COVER.fullmatch, images[folder])):
            return True
        sizes = [len(images.get((*folder, name), ())) or 2 for name in children[folder]]
        few = len(sizes) > 1 and len(images[folder]) < sum(sizes) / len(sizes)
        return few and among_groups[folder[:-1]]

    holders = {folder for folder in images if folder and not is_stray(folder)}
    found = {
        folder: next((folder[:i] for i in range(1, len(folder) + 1) if folder[:i] in holders), ())
        for folder in images
    }
    found = _without_sides(found)
    names = set(found.values()) - {()}
    start, stop = _wrappers(names, top)
    return {folder: "/".join(name[start : len(name) - stop]) for folder, name in found.items()}


def _without_sides(classes: dict[Folder, Folder]) -> dict[Folder, Folder]:
    """Make one class of gallery/ann and queries/ann, and of ann/gallery and ann/queries."""
    children = _children(set(classes.values()))
    divided = {p for p, names in children.items() if len(names) > 1 and all(map(is_side, names))}

    def without(name: Folder) -> Folder:
        return tuple(step for depth, step in enumerate(name) if name[:depth] not in divided) or name

    return {folder: without(name) for folder, name in classes.items()} if divided else classes


def _wrappers(names: set[Folder], top: str | None) -> tuple[int, int]:
    """Count the folders that all classes have before and after them, and that say nothing."""
    start = stop = 0
    shortest, path = min(map(len, names), default=0), min(names, default=())
    while start < shortest and {name[start] for name in names} == {path[start]}:
        step = path[start]
        # Unpacking an archive often doubles a folder.
        doubled = (top, *path[:-1]).count(step) > 1 or (top is None and part_of(step))
        if not (is_container(step) or (doubled and start + 1 < shortest)):
            break
        start += 1
    while start + stop + 1 < shortest and len(steps := {name[-1 - stop] for name in names}) == 1:
        if not is_container(steps.pop()):
            break
        stop += 1
    return start, stop


def _children(folders: Collection[Folder]) -> dict[Folder, set[str]]:
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return dict(children)


def _part(folder: Folder) -> str:
    return part_of(folder[-1]) or ""


def _rest(folder: Folder) -> str:
    name = part_name(folder[-1])
    return name.rest if name else ""
