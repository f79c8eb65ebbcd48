"""The encodings of docs/costs.md, as real bytes. Unpacking knows only sizes and settings."""

import io

import numpy as np


def _pack_bits(numbers, width):
    return np.packbits((np.int64(numbers)[:, None] >> np.arange(width)) & 1).tobytes()


def _read_bits(stream, count, width):
    packed = np.frombuffer(stream.read(-(-count * width // 8)), np.uint8)
    return np.unpackbits(packed, count=count * width).reshape(count, width) @ 2 ** np.arange(width)


def _elias_fano(count, entries):
    """The number of low bits, the length of the unary part, and whether that beats a mask."""
    low = int(np.log2(entries / count))
    unary = count + entries // 2**low
    return low, unary, count * low + unary < entries


def _pack_places(mask):
    places = np.flatnonzero(mask)
    low, unary, is_shorter = _elias_fano(len(places), len(mask))
    if not is_shorter:
        return _pack_bits(mask, 1)
    highs = np.zeros(unary, int)
    highs[(places >> low) + np.arange(len(places))] = 1
    return _pack_bits(np.r_[highs, ((places[:, None] >> np.arange(low)) & 1).ravel()], 1)


def _read_places(stream, count, entries):
    low, unary, is_shorter = _elias_fano(count, entries)
    if not is_shorter:
        return _read_bits(stream, entries, 1) == 1
    highs, lows = np.split(_read_bits(stream, unary + count * low, 1), [unary])
    places = (np.flatnonzero(highs) - np.arange(count)) << low
    return np.isin(np.arange(entries), places + lows.reshape(count, low) @ 2 ** np.arange(low))


def pack(tensors, masks=None, bits=None):
    """Of flat float32 tensors."""
    message = b""
    if masks is not None:
        message += _pack_places(np.concatenate(masks))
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
        mask = _read_places(stream, max(round(fraction * entries), 1), entries)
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
