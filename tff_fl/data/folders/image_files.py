"""Reads image files from folders by class, which may lie in folders by client and by split."""

import collections
import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tff_fl.data import files
from tff_fl.data.checks import first_line, listed, whole_number
from tff_fl.data.clients.pool import Pool
from tff_fl.data.folders.listing import OWN_READER, Listing, are_splits

_QUARTER_TURNS = (5, 6, 7, 8)  # Of EXIF's orientations.


def read_images(listing: Listing, image_size: int | None) -> Pool:
    paths = [entry.path for entry in listing.entries]
    *outer, classes = list(zip(*(entry.names for entry in listing.entries), strict=True)) or [()]
    outer = [names for names in outer if len(set(names)) > 1]
    if len(set(classes)) < 2 or len(outer) > 1 or are_splits(classes):
        raise ValueError(
            f"{listing.folder} holds images such as {listing.shown(listing.entries[0])!r}, in "
            f"folders named {listed(dict.fromkeys(classes), 5) or 'nothing'}; arrange two classes "
            "or more as CLASS/image or CLIENT/CLASS/image, with or without folders for train and "
            f"test above them, or {OWN_READER}."
        )
    size, mode = _common_form(paths, image_size)
    shape = len(paths), size[1], size[0], len(mode)
    files.check_size(listing.folder, math.prod(shape), files.MAX_ARRAY_BYTES)
    pixels = np.empty(shape, np.uint8)
    for row, path in zip(pixels, paths, strict=True):
        with _opened(path) as image:
            row[:] = np.atleast_3d(_flattened(image).convert(mode).resize(size, Image.BILINEAR))

    pool = Pool(str(listing.folder), pixels, np.array(classes, object), notes=list(listing.notes))
    if image_size:
        pool.settings["image_size"] = image_size
    if outer:
        pool.assign_clients(np.array(outer[0], object))
        pool.notes.append(f"The clients are the folders {listed(pool.client_names, 5)}.")
        _warn_if_swapped(listing.folder, outer[0], classes)
    if listing.is_test:
        pool.mark_test(listing.is_test)
    pool.classify()
    pool.notes.append(f"The classes are the images' folders: {listed(pool.class_names or (), 5)}.")
    return pool


def _common_form(paths: list[Path], image_size: int | None) -> tuple[tuple[int, int], str]:
    """From the files' headers: the width and height, and "L" if all are grey, or else "RGB"."""
    sizes: dict[tuple[int, int], Path] = {}
    is_grey = True
    for path in paths:
        with _opened(path) as image:
            mode, size = image.mode, image.size
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            frames = getattr(image, "n_frames", 1) if image.format != "MPO" else 1
        if mode.startswith(("I", "F")) or frames > 1:
            what = "several frames" if frames > 1 else "more than 8 bits a channel"
            raise ValueError(f"{path} has {what}, which would be lost; {OWN_READER}.")
        is_grey &= Image.getmodebase(mode) == "L"
        sizes.setdefault(size[::-1] if is_turned else size, path)
        if len(sizes) > 1 and image_size is None:
            one, other = (f"{each} is {w} x {h} pixels" for (w, h), each in sizes.items())
            raise ValueError(f"{one}, and {other}; set image_size to resize them all.")
    if image_size is not None:
        side = whole_number("image_size", image_size, minimum=1)
        return (side, side), "L" if is_grey else "RGB"
    return next(iter(sizes)), "L" if is_grey else "RGB"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{path} cannot be read as an image ({first_line(error)}); replace or remove it."
        ) from error


def _flattened(image: Image.Image) -> Image.Image:
    """Upright, and on white where it is transparent, as a viewer shows it."""
    upright = ImageOps.exif_transpose(image) or image
    if not upright.has_transparency_data:
        return upright
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))


def _warn_if_swapped(folder: Path, clients: tuple[str, ...], classes: tuple[str, ...]) -> None:
    holders = collections.Counter(name for _, name in set(zip(clients, classes, strict=True)))
    if max(holders.values()) == 1:
        warnings.warn(
            f"No two clients of {folder} share a class. Its outer folders, such as {clients[0]!r}, "
            f"were read as clients, and its inner ones, such as {classes[0]!r}, as classes. If it "
            "is the other way round, swap the two levels.",
            stacklevel=2,
        )
