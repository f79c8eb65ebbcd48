"""Brings images to one form: `[N, height, width, channels]`, with a known background."""

from collections.abc import Sequence

import numpy as np

from tff_fl.data.checks import refuse_given
from tff_fl.data.clients.pool import Pool

_SAMPLE_SIZE = 1000
_LETTERS = 26


def prepare_images(
    pool: Pool, *, only_digits: bool, background: int | None, blank: int | None = None
) -> None:
    """Works in place. `blank` is the value of the file's blank pixels, where a reader knows it."""
    pixels = pool.x[..., None] if pool.x.ndim == 3 else pool.x
    if pixels.ndim != 4 or pixels.shape[1] <= 4 < pixels.shape[2] == pixels.shape[3]:
        raise ValueError(
            f"{pool.origin}: the images have shape {pool.x.shape}; store them as "
            "[examples, height, width] or [examples, height, width, channels]."
        )
    pool.check_finite(pixels, "a pixel")
    pool.x = pixels = _as_bytes_or_floats(pixels, pool.notes)

    pool.settings["only_digits"] = only_digits
    if only_digits:
        _keep_digits(pool)

    blank = _find_blank(pixels) if blank is None else blank
    if blank is None:
        refuse_given(f"{pool.origin}, whose images have no blank background", background=background)
        return
    pool.settings["background"] = background = int(background or 0)
    if blank != background:
        pixels = pixels if pixels.flags.writeable else pixels.copy()
        pool.x = np.subtract(_white(pixels), pixels, out=pixels)
        pool.notes.append(f"The images were inverted, so that blank pixels are {background}.")


def compact(pixels: np.ndarray) -> np.ndarray:
    """Floats that are exactly bytes / 255 as those bytes, in a quarter of the memory."""
    with np.errstate(invalid="ignore", over="ignore"):
        levels = np.rint(pixels * 255).astype(np.uint8)
        return levels if (np.abs(levels / np.float32(255) - pixels) < 1e-6).all() else pixels


def join_compacted(parts: Sequence[np.ndarray]) -> np.ndarray:
    if any(part.dtype != np.uint8 for part in parts):
        parts = [part / np.float32(255) if part.dtype == np.uint8 else part for part in parts]
    return np.concatenate(parts)


def _as_bytes_or_floats(pixels: np.ndarray, notes: list[str]) -> np.ndarray:
    if pixels.dtype == np.uint8:
        if pixels.max() == 1:  # Black and white: as bytes, both would be black.
            return pixels * np.uint8(255)
        return pixels
    low, high = float(pixels.min()), float(pixels.max())
    if low >= 0 and 1 < high <= 255 and np.array_equal(levels := pixels.astype(np.uint8), pixels):
        notes.append("The pixels are whole numbers up to 255, and were divided by 255.")
        return levels
    if low < 0 or high > 1:
        notes.append(f"The pixels run from {low:g} to {high:g}, and are used as they are.")
    return pixels.astype(np.float32, copy=False)


def _white(pixels: np.ndarray) -> int:
    return 255 if pixels.dtype == np.uint8 else 1


def _find_blank(pixels: np.ndarray) -> int | None:
    """0 or 1 for grey drawings on an even black or white ground. None for photographs."""
    if pixels.shape[-1] != 1 or (pixels.dtype != np.uint8 and pixels.max() > 1) or pixels.min() < 0:
        return None
    sample = pixels[:: max(1, len(pixels) // _SAMPLE_SIZE), :, :, 0] / np.float32(_white(pixels))
    is_border = np.ones(sample.shape[1:], bool)
    is_border[1:-1, 1:-1] = False
    for blank in (0, 1):
        is_blank = np.abs(sample - blank) <= 0.02
        if is_blank[:, is_border].mean() >= 0.8 and is_blank.mean() >= 0.5:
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
