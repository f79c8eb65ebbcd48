"""What lies along a tensor's axis, and how two axes are made to be cut alike.

An axis is a run of `Units`, a `Chain` of axes end to end (Concatenate), or a row-major `Product`
of axes (Flatten, an LSTM's four gates). Tying two axes is unification: a run of units is a
variable, which may turn out to be another run or to have parts. Whatever does not unify stays
whole, so a cut is never wrong.
"""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence


class Axis:
    """One axis of a tensor or a weight. `size` is its length in the full model, if known."""

    size: int | None


@dataclasses.dataclass(eq=False)
class Units(Axis):
    size: int | None
    whole: bool = False
    reason: str | None = None
    same_as: Axis | None = None


@dataclasses.dataclass(unsafe_hash=True)
class Chain(Axis):
    size: int
    parts: tuple[Axis, ...]


@dataclasses.dataclass(unsafe_hash=True)
class Product(Axis):
    size: int
    parts: tuple[Axis, ...]


Axes = tuple[Axis, ...]
Counts = Mapping[Units, int]


def fixed(size: int | None, reason: str | None = None) -> Units:
    return Units(size, whole=True, reason=reason)


def free(size: int | None) -> Units:
    # An axis of one may be broadcast, so it must never take part in a cut.
    return Units(size, whole=size in (None, 1))


def length(axis: Axis) -> int:
    """The size of an axis that is known to have one, as every weight's has."""
    assert axis.size is not None
    return axis.size


def chain(*parts: Axis) -> Axis:
    if any(part.size is None for part in parts):
        return _unknown(parts)
    flat = [p for part in parts for p in (part.parts if isinstance(part, Chain) else [part])]
    return flat[0] if len(flat) == 1 else Chain(sum(map(length, flat)), tuple(flat))


def product(*parts: Axis) -> Axis:
    if any(part.size is None for part in parts):
        return _unknown(parts)
    flat = [factor for part in parts for factor in _factors(part) if factor.size != 1]
    if len(flat) < 2:
        return flat[0] if flat else fixed(1)
    return Product(math.prod(map(length, flat)), tuple(flat))


def resolve(axis: Axis) -> Axis:
    """The axis, with all that ties have taught about its units filled in."""
    while isinstance(axis, Units) and axis.same_as is not None:
        axis = axis.same_as
    if isinstance(axis, Chain):
        return chain(*map(resolve, axis.parts))
    if isinstance(axis, Product):
        return product(*map(resolve, axis.parts))
    return axis


def runs(axis: Axis) -> Iterator[Units]:
    """The runs of units that make up an axis."""
    axis = resolve(axis)
    if isinstance(axis, Chain | Product):
        for part in axis.parts:
            yield from runs(part)
    elif isinstance(axis, Units):
        yield axis


def cuttable_runs(axis: Axis) -> list[Units]:
    return list(dict.fromkeys(run for run in runs(axis) if not run.whole))


def narrow_size(axis: Axis, counts: Counts) -> int:
    axis = resolve(axis)
    if isinstance(axis, Chain | Product):
        sizes = [narrow_size(part, counts) for part in axis.parts]
        return sum(sizes) if isinstance(axis, Chain) else math.prod(sizes)
    assert isinstance(axis, Units)
    return counts.get(axis, length(axis))


def count_for_size(axis: Axis, run: Units, size: int, counts: Counts) -> int:
    """The fewest units of `run` that give `axis` at least `size` entries, or else all of them."""
    return 1 + bisect.bisect_left(
        range(1, length(run)), size, key=lambda count: narrow_size(axis, {**counts, run: count})
    )


def keep_whole(axis: Axis, reason: str) -> None:
    for run in runs(axis):
        run.whole = True
        run.reason = run.reason or reason


def tie(a: Axis, b: Axis, reason: str) -> None:
    """Makes both axes keep the same positions; where they cannot, they stay whole for `reason`."""
    a, b = resolve(a), resolve(b)
    if a == b:
        return
    if isinstance(b, Units) and not isinstance(a, Units):
        a, b = b, a
    if a.size is None or a.size != b.size:
        _keep_all_whole([a, b], reason)
    elif isinstance(a, Units):
        if a.whole or (isinstance(b, Units) and b.whole):
            keep_whole(b, a.reason or reason)
        a.same_as = b
    elif isinstance(a, Chain) and isinstance(b, Chain):
        if [part.size for part in a.parts] != [part.size for part in b.parts]:
            _keep_all_whole([a, b], reason)
            return
        for left, right in zip(a.parts, b.parts, strict=True):
            tie(left, right, reason)
    else:
        _tie_factors(a, b, reason)


def _tie_factors(a: Axis, b: Axis, reason: str) -> None:
    """Pairs factors from the fastest-varying one, splitting a run that spans several."""
    left, right = _factors(a), _factors(b)
    while left and right:
        # The previous step may have given parts to any factor that remains.
        left, right = _factors(resolve(product(*left))), _factors(resolve(product(*right)))
        if length(left[-1]) < length(right[-1]):
            left, right = right, left
        larger, smaller = left.pop(), right.pop()
        times, remainder = divmod(length(larger), length(smaller))
        if larger.size == smaller.size:
            tie(larger, smaller, reason)
        elif isinstance(larger, Units) and not remainder:
            outer = dataclasses.replace(larger, size=times)
            inner = dataclasses.replace(larger, size=smaller.size)
            larger.same_as = product(outer, inner)
            left.append(outer)
            tie(inner, smaller, reason)
        else:
            _keep_all_whole([larger, smaller, *left, *right], reason)
            return


def _factors(axis: Axis) -> list[Axis]:
    return list(axis.parts) if isinstance(axis, Product) else [axis]


def _keep_all_whole(axes: Sequence[Axis], reason: str) -> None:
    for axis in axes:
        keep_whole(axis, reason)


def _unknown(parts: Sequence[Axis]) -> Axis:
    _keep_all_whole(parts, "it is joined with an axis of unknown size")
    return fixed(None)


def narrowed(axis: Axis, narrow_runs: Mapping[Units, Units]) -> Axis:
    """The same axis in a narrow model, which has `narrow_runs` in place of the full ones."""
    axis = resolve(axis)
    if isinstance(axis, Chain | Product):
        join = chain if isinstance(axis, Chain) else product
        return join(*(narrowed(part, narrow_runs) for part in axis.parts))
    assert isinstance(axis, Units)
    return narrow_runs.get(axis, axis)
