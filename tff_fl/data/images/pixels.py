"""Brings images to one form: `[N, height, width, channels]`, with a known background."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_fl.data.blocks import block_slices
from tff_fl.data.checks import refuse_given
from tff_fl.data.clients.pool import Pool

_SAMPLE_SIZE = 1000
_LETTERS = 26


class Levels(NamedTuple):
    """All that the treatment of pixels depends on."""

    low: float
    high: float
    are_whole: bool

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Levels":
        def measured(block: np.ndarray) -> Levels:
            are_whole = block.dtype.kind != "f" or np.array_equal(np.rint(block), block)
            return cls(float(block.min()), float(block.max()), are_whole)

        blocks = (measured(pixels[block]) for block in block_slices(pixels.shape))
        return functools.reduce(cls.joined, blocks)

    def joined(self, other: "Levels") -> "Levels":
        are_whole = self.are_whole and other.are_whole
        return Levels(min(self.low, other.low), max(self.high, other.high), are_whole)

    def kind(self, dtype: np.dtype) -> str:
        if dtype == np.uint8:
            return "bits" if self.high == 1 else "bytes"
        return "bytes" if self.low >= 0 and 1 < self.high <= 255 and self.are_whole else "floats"

    @property
    def are_fractions(self) -> bool:
        return bool(np.float32(self.low) >= 0 and np.float32(self.high) <= 1)


@dataclasses.dataclass(frozen=True)
class PixelForm:
    kind: str
    is_inverted: bool = False
    guessed_from: Levels | None = None  # Those of a sample, if the rest has not been read.

    def apply(self, x: np.ndarray) -> np.ndarray:
        x = x[..., None] if x.ndim == 3 else x
        x = x.astype(np.float32 if self.kind == "floats" else np.uint8, copy=False)
        if self.kind == "bits":  # As bytes, black and white would both be black.
            x = x * np.uint8(255)
        if self.is_inverted:
            x = np.subtract(_white(x), x, out=x if x.flags.writeable else None)
        return x

    def objection(self, x: np.ndarray) -> str | None:
        guess = self.guessed_from
        if guess is None or (x.dtype == np.uint8 and guess.high > 1):
            return None
        if not (np.abs(x) <= np.finfo(np.float32).max).all():
            return "a pixel is NaN, infinite or beyond float32; correct it or remove the example"
        levels = guess.joined(Levels.of(x))
        is_out_of_range = self.is_inverted and self.kind == "floats" and not levels.are_fractions
        if levels.kind(x.dtype) == self.kind and not is_out_of_range:
            return None
        return (
            f"its pixels are unlike the {'whole ' * guess.are_whole}numbers from {guess.low:g} to "
            f"{guess.high:g} in the images that decided their scale; correct it, or convert the "
            "folder with tff-fl-convert, which looks at all images"
        )

    def content(self) -> list[np.ndarray]:
        return [np.array([self.is_inverted])]


def survey_pixels(pool: Pool, step: int = 1) -> Levels:
    """Checks and measures every `step`th image."""
    shape = (*pool.x.shape, 1) if pool.x.ndim == 3 else pool.x.shape
    if len(shape) != 4 or shape[1] <= 4 < shape[2] == shape[3]:
        raise ValueError(
            f"{pool.origin}: the images have shape {pool.x.shape}; store them as "
            "[examples, height, width] or [examples, height, width, channels]."
        )
    pool.check_finite(pool.x[::step], "a pixel", step=step)
    return Levels.of(pool.x[::step])


def prepare_images(pool: Pool, *, only_digits: bool, background: int | None) -> None:
    """Works in place. Of mapped images it reads a sample at most, and leaves `pool.form`."""
    step = max(1, len(pool.x) // _SAMPLE_SIZE)
    is_known = "levels" in pool.survey
    if is_known:
        levels = Levels(*pool.survey["levels"])
    else:
        levels = survey_pixels(pool, step if pool.mapped else 1)
    kind = levels.kind(pool.x.dtype)
    if kind == "bytes" and pool.x.dtype != np.uint8:
        pool.notes.append("The pixels are whole numbers up to 255, and were divided by 255.")
    elif kind == "floats" and (levels.low < 0 or levels.high > 1):
        pool.notes.append(
            f"The pixels run from {levels.low:g} to {levels.high:g}, and are used as they are."
        )

    pool.settings["only_digits"] = only_digits
    if only_digits:
        _keep_digits(pool)

    blank = pool.survey.get("blank")
    if blank is None and (kind != "floats" or levels.are_fractions):
        blank = _find_blank(pool.x[::step], PixelForm(kind))
    if blank is None:
        refuse_given(f"{pool.origin}, whose images have no blank background", background=background)
    else:
        pool.settings["background"] = background = int(background or 0)
    if is_inverted := blank != background:
        pool.notes.append(f"The images were inverted, so that blank pixels are {background}.")
    if pool.mapped:
        pool.form = PixelForm(kind, is_inverted, None if is_known else levels)
    else:
        pool.x = PixelForm(kind, is_inverted).apply(pool.x)


def compact(pixels: np.ndarray) -> np.ndarray:
    """Floats that are exactly bytes / 255 as those bytes, in a quarter of the memory."""
    with np.errstate(invalid="ignore", over="ignore"):
        levels = np.rint(pixels * 255).astype(np.uint8)
        return levels if (np.abs(levels / np.float32(255) - pixels) < 1e-6).all() else pixels


def join_compacted(parts: Sequence[np.ndarray]) -> np.ndarray:
    if any(part.dtype != np.uint8 for part in parts):
        parts = [part / np.float32(255) if part.dtype == np.uint8 else part for part in parts]
    return np.concatenate(parts)


def _white(pixels: np.ndarray) -> int:
    return 255 if pixels.dtype == np.uint8 else 1


def _find_blank(sample: np.ndarray, form: PixelForm) -> int | None:
    """0 or 1 for grey drawings on an even black or white ground. None for photographs."""
    if sample.shape[3:] not in ((), (1,)):
        return None
    counts = np.zeros((2, *sample.shape[1:3]), np.int64)  # Of black and of white, at each place.
    for block in block_slices(sample.shape):
        pixels = form.apply(sample[block])[..., 0]
        shades = pixels / np.float32(_white(pixels))
        counts += [(np.abs(shades - blank) <= 0.02).sum(axis=0) for blank in (0, 1)]
    is_border = np.ones(sample.shape[1:3], bool)
    is_border[1:-1, 1:-1] = False
    for blank, count in enumerate(counts):
        on_border, overall = (c.sum() / (c.size * len(sample)) for c in (count[is_border], count))
        if on_border >= 0.8 and overall >= 0.5:
            return blank
    return None


def _keep_digits(pool: Pool) -> None:
    names = (pool.class_names or ())[:10]
    pool.kept = np.flatnonzero(pool.y < 10)
    if names != tuple("0123456789"[: len(names)]) or not len(pool.kept):
        refuse_given(f"{pool.origin}, whose first classes are not digits", only_digits=True)
    # Letters are often numbered 1 to 26, and SVHN's digit 0 is its class 10.
    if pool.y.min() > 0 and 10 <= pool.y.max() <= _LETTERS:
        refuse_given(f"{pool.origin}, whose classes do not count from 0", only_digits=True)
    pool.class_names = names
