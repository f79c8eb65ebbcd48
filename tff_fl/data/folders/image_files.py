"""Reads image files from folders by class, which may lie in folders by client and by split."""

import collections
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from tff_fl._internal.checks import listed
from tff_fl.data import copies
from tff_fl.data.clients.raw_data import RawData
from tff_fl.data.decisions import Decisions
from tff_fl.data.folders.listing import OWN_READER, PARQUET, TABLES, Listing, are_splits, suffix_of
from tff_fl.data.images import decoding
from tff_fl.data.options import Options
from tff_fl.data.tables.table import Table, tidy
from tff_fl.data.tables.table_file import read_table

_FEWEST_DISTINCT = 4  # A class of fewer pictures, such as drawn symbols, has to repeat them.

LEVELS = ("inner", "outer")
_PICTURES = r"(jpeg|png|raw)?(image|img|photo|picture|pic|frame|scan|file)s?"
_PIECES = r"part|batch|chunk|shard|fold|split|subset|archive"
_HOLDERS = r"client|site|hospital|cent(er|re)|node|silo"
_NO_CLASS = re.compile(rf"{_PICTURES}\d*|.*?({_PIECES})\d+|({_HOLDERS})\d+")
_MASKS = re.compile(r"(mask|label|annotation|segmentation|seg|gt|groundtruth)s?")
_NUMBER = re.compile(r"(\d+)\D*$")
_FEWEST_TO_TELL = 5


def read_images(listing: Listing, options: Options) -> RawData:
    roles = _roles_of(listing, options.class_level)
    if not options.schema.earlier_rules:
        _refuse_doubtful(listing, roles, options.class_level)
    decisions = Decisions(notes=list(listing.notes))
    pixels = decoding.decode(listing.folder, [e.path for e in listing.entries], options, decisions)
    labels = {"class": roles.classes, "client": roles.clients, "is_test": listing.is_test}
    # As objects, since pandas' own type for text cannot hold a file's name that is not UTF-8.
    about = pd.DataFrame({name: own for name, own in labels.items() if own}, dtype=object)
    about = about.astype({"is_test": bool} if listing.is_test else {})
    if options.refuses_copies:
        is_copy = _copies(listing, pixels, about)
        if is_copy.any():
            decisions.notes.append(
                f"Images left out as copies of another: {is_copy.sum()}, first "
                f"{listing.shown(listing.entries[is_copy.argmax()])!r}. keep_repeats keeps them."
            )
            pixels, about = pixels[~is_copy], about[~is_copy]

    raw = RawData(str(listing.folder), pixels, about["class"].to_numpy(), **vars(decisions))
    raw.settings |= options.given("class_level")
    if roles.clients:
        raw.assign_clients(about["client"].to_numpy())
        raw.notes.append(f"The clients are the folders {listed(raw.client_names, 5)}.")
    if listing.is_test:
        raw.mark_test(about["is_test"].to_numpy())
    raw.classify()
    raw.notes.append(f"The classes are the images' folders: {listed(raw.class_names or (), 5)}.")
    return raw


def _copies(listing: Listing, pixels: np.ndarray, about: pd.DataFrame) -> np.ndarray:
    """Refuses a folder that repeats another, and marks each client's copies of its own images.

    Of a training image and its twin among the test images, it marks the twin.
    """
    shows_something = np.array([(image != image[0, 0]).any() for image in pixels])
    pictures = about.assign(key=copies.keys_of(pixels))[shows_something]
    folders = [listing.entries[at].path.parent.relative_to(listing.folder) for at in pictures.index]
    is_test = pictures["is_test"].to_numpy() if listing.is_test else None
    for level in [folder.parent for folder in folders], folders:
        names = np.array(list(map(str, level)), object)
        copies.refuse_copies(listing.folder, names, pictures.key.to_numpy(), is_test=is_test)

    own = [name for name in ("client", "class") if name in about]
    pictures = pictures.assign(**{name: pd.factorize(pictures[name].to_numpy())[0] for name in own})
    pictures = pictures[pictures.groupby(own).key.transform("nunique") >= _FEWEST_DISTINCT]
    if listing.is_test:
        pictures = pictures.sort_values("is_test", kind="stable")
    return about.index.isin(pictures.index[pictures.duplicated([*own, "key"])])


class _Roles(NamedTuple):
    """The name of each image's class, and of its client if folders give those."""

    classes: tuple[str, ...]
    clients: tuple[str, ...] | None


def _roles_of(listing: Listing, class_level: str | None) -> _Roles:
    """Finds the classes and clients. By default the images' own folders are the classes."""
    if class_level not in (None, *LEVELS):
        raise ValueError(f"class_level must be one of {listed(LEVELS)}, not {class_level!r}.")
    *outer, inner = list(zip(*(entry.names for entry in listing.entries), strict=True)) or [()]
    outer = [names for names in outer if len(set(names)) > 1]
    classes, clients = inner, outer[0] if outer else None
    if class_level == "outer":
        if clients is None:
            raise ValueError(
                f"{listing.folder} has no folders that differ above those of its images; leave "
                "class_level out."
            )
        classes, clients = clients, inner if len(set(inner)) > 1 else None
    if len(set(classes)) < 2 or len(outer) > 1 or are_splits(classes):
        turned = "set class_level=outer if the outer folders are the classes, " * (len(outer) == 1)
        raise ValueError(
            f"{listing.folder} holds images such as {listing.shown(listing.entries[0])!r}, in "
            f"folders named {listed(dict.fromkeys(classes), 5) or 'nothing'}; {turned}arrange two "
            "classes or more as CLASS/image or CLIENT/CLASS/image, with or without folders for "
            f"train and test above them, or {OWN_READER}."
        )
    return _Roles(classes, clients)


def _refuse_doubtful(listing: Listing, roles: _Roles, class_level: str | None) -> None:
    """Refuses masks as clients, and without a `class_level` any sign that the classes are none."""
    stems = [tidy(entry.path.stem) for entry in listing.entries]
    if roles.clients and (masks := _masks(roles.clients)):
        raise ValueError(
            f"In {listing.folder}, {masks}; move those away, or rename it if it is a client."
        )
    if class_level:
        return
    doubt = (
        _masks(roles.classes)
        or _telling_name(roles.classes)
        or _equal_file_names(roles.classes, stems)
        or _table_of_labels(listing, roles.classes, stems)
        or _unshared_classes(roles)
    )
    if doubt:
        outer = " to outer if the folders above them are," * bool(roles.clients)
        raise ValueError(
            f"In {listing.folder}, the folders {listed(dict.fromkeys(roles.classes), 4)} may be no "
            f"classes: {doubt}; set class_level to inner if they are,{outer} or else arrange the "
            f"images as CLASS/image, or {OWN_READER}."
        )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _masks(folders: Sequence[str]) -> str | None:
    """Describes a folder of masks that lies beside one of images. Alone, "mask" may be a class."""
    names = list(dict.fromkeys(folders))
    masks = [name for name in names if _MASKS.fullmatch(_plain(name))]
    images = [name for name in names if re.fullmatch(_PICTURES, _plain(name))]
    return f"{masks[0]!r} seems to hold the masks of {images[0]!r}" if masks and images else None


def _telling_name(classes: Sequence[str]) -> str | None:
    name = next((n for n in dict.fromkeys(classes) if _NO_CLASS.fullmatch(_plain(n))), None)
    return name and f"{name!r} is named like a part of the files or a client"


def _equal_file_names(classes: Sequence[str], stems: Sequence[str]) -> str | None:
    """Describes file names that recur across folders, unless each class just counts its files."""
    by_class = collections.defaultdict(set)
    for name, stem in zip(classes, stems, strict=True):
        by_class[name].add(stem)
    holders = collections.Counter(stem for own in by_class.values() for stem in own)
    for name, own in by_class.items():
        shared = sorted(stem for stem in own if holders[stem] > 1)
        if len(shared) >= max(_FEWEST_TO_TELL, 0.9 * len(own)):
            numbers = [_NUMBER.search(stem) for stem in shared]
            if not all(number and int(number[1]) < 2 * len(stems) for number in numbers):
                return f"the file names of {name!r}, such as {shared[0]!r}, recur in another"
    return None


def _table_of_labels(listing: Listing, classes: Sequence[str], stems: Sequence[str]) -> str | None:
    """Describes a table that lists most images, unless one of its columns matches their folders."""
    counts = collections.Counter(stems)
    class_of = {stem: own for stem, own in zip(stems, classes, strict=True) if counts[stem] == 1}
    for path in (path for path in listing.others if suffix_of(path) in TABLES + PARQUET):
        try:
            table = read_table(path)
        except ValueError:
            return f"{path.name} may hold the labels, and cannot be read as a table"
        plain = [name for name in table.columns if table.first_nested(name) is None]
        for column in plain if len(table.columns) > 1 else ():
            cells = table.cells(column).by_row()
            found = [
                class_of.get(cell) or class_of.get(PureWindowsPath(cell).stem) for cell in cells
            ]
            rows = np.flatnonzero([name is not None for name in found])
            if len(set(cells[rows])) > len(stems) / 2:
                folders = [found[row] for row in rows]
                if not any(_agrees(table, name, rows, folders) for name in plain):
                    return f"{path.name} lists the images, and none of its columns matches those"
    return None


def _agrees(table: Table, column: str, rows: np.ndarray, folders: Sequence[str | None]) -> bool:
    """Whether the column has one value for each folder, and one folder for each value."""
    cells = table.cells(column).by_row()[rows]
    return len(set(zip(cells, folders, strict=True))) == len(set(cells)) == len(set(folders))


def _unshared_classes(roles: _Roles) -> str | None:
    """Describes classes that each lie in one outer folder, as patients do inside diagnoses."""
    classes, clients = roles
    if clients and len(set(zip(classes, clients, strict=True))) == len(set(classes)):
        return "each lies in only one of the folders above them"
    return None
