"""The encodings of docs/methods.md, as real bytes. Unpacking knows only sizes and settings."""

import io

import numpy as np


def _pack_bits(numbers, width):
    return np.packbits((np.int64(numbers)[:, None] >> np.arange(width)) & 1).tobytes()


def _read_bits(stream, count, width):
    packed = np.frombuffer(stream.read(-(-count * width // 8)), np.uint8)
    return np.unpackbits(packed, count=count * width).reshape(count, width) @ 2 ** np.arange(width)


def pack(tensors, masks=None, bits=None):
    """Of flat float32 tensors."""
    message = b""
    if masks is not None:
        mask = np.concatenate(masks)
        width, places = (len(mask) - 1).bit_length(), np.flatnonzero(mask)
        is_listed = len(places) * width < len(mask)
        message += _pack_bits(places, width) if is_listed else _pack_bits(mask, 1)
        tensors = [values[mask] for values, mask in zip(tensors, masks, strict=True)]
    for values in filter(len, tensors):
        if bits is None:
            message += values.tobytes()
        else:
            ends = np.float32([values.min(), values.max()])
            levels = np.round((values - ends[0]) / (np.ptp(ends) or 1) * (2**bits - 1))
            message += ends.tobytes() + _pack_bits(levels, bits)
    return message


def unpack(message, sizes, fraction=None, bits=None):
    stream, entries = io.BytesIO(message), sum(sizes)
    mask = np.ones(entries, bool)
    if fraction is not None:
        count, width = max(round(fraction * entries), 1), (entries - 1).bit_length()
        if count * width < entries:
            mask = np.isin(np.arange(entries), _read_bits(stream, count, width))
        else:
            mask = _read_bits(stream, entries, 1) == 1
    values = []
    for count in filter(None, (part.sum() for part in np.split(mask, np.cumsum(sizes)[:-1]))):
        if bits is None:
            values.append(np.frombuffer(stream.read(4 * count), np.float32))
        else:
            low, high = np.frombuffer(stream.read(8), np.float32)
            values.append(low + _read_bits(stream, count, bits) * (high - low) / (2**bits - 1))
    assert not stream.read()
    vector = np.zeros(entries)
    vector[mask] = np.concatenate(values)
    return vector
