"""From `--grid` flags to the settings that they span."""

import difflib
import hashlib
import itertools
import math
import urllib.parse
from collections.abc import Mapping, Sequence

from .options import Flag

Setting = dict[str, str]  # {flag: value}

MOST_RUNS = 10_000
_LONGEST_NAME = 200
_NOT_AN_AXIS = {
    "seed": "Use --seeds.",
    "output_dir": "Each run gets a folder inside it.",
    "start_afresh": "Give it once, for all runs.",
    "runtime": "It does not change a result.",
    "ray_address": "It does not change a result.",
}


def settings_of(grid: Sequence[str], flags: Mapping[str, Flag], seeds: int) -> list[Setting]:
    axes: dict[str, list[str]] = {}
    for text in grid:
        name, values = _axis(text, [*flags, "flagfile"])
        if name in axes:
            raise ValueError(f"--grid names {name} twice. Give all its values at once.")
        axes[name] = values
    if (runs := seeds * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise ValueError(f"The grid has {runs:,} runs, and {MOST_RUNS:,} is the most. Thin it out.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def arguments_of(setting: Setting, common: Sequence[str], flags: Mapping[str, Flag]) -> list[str]:
    """A grid's value beats the common flags, and those beat a grid's flag file."""
    arguments = [f"--flagfile={setting['flagfile']}"] if "flagfile" in setting else []
    arguments += [line for line in common if line[2:].partition("=")[0] not in setting]
    for name, value in setting.items():
        if name != "flagfile":
            values = value.split("+") if flags[name].kind == "repeated" else [value]
            arguments += [f"--{name}={each}" for each in values]
    return arguments


def folder_name(setting: Setting, seed: int) -> str:
    """It does not depend on the rest of the grid's values, or on the order of its flags."""
    pairs = [f"{name}={urllib.parse.quote(setting[name], safe='=+')}" for name in sorted(setting)]
    if len(text := ",".join(pairs)) > _LONGEST_NAME:
        pairs = [hashlib.sha256(text.encode()).hexdigest()[:16]]
    return ",".join([*pairs, f"seed={seed}"])


def _axis(text: str, known: Sequence[str]) -> tuple[str, list[str]]:
    name, _, listed = text.partition("=")
    name = name.strip().removeprefix("--")
    if name in _NOT_AN_AXIS:
        raise ValueError(f"--grid cannot vary {name}. {_NOT_AN_AXIS[name]}")
    if name not in known:
        near = difflib.get_close_matches(name, known, 1)
        raise ValueError(
            f"--grid={text} names no flag. "
            + (f"Did you mean {near[0]}?" if near else "Write --grid=FLAG=VALUE,VALUE.")
        )
    values = [value.strip() for value in listed.split(";" if ";" in listed else ",")]
    values = [value for value in values if value]
    if not values or len(set(values)) < len(values):
        raise ValueError(f"--grid={text} needs values that differ, as in --grid={name}=A,B.")
    return name, values
