"""Declares flags in groups, and knows afterwards which of them applied."""

import contextlib
import csv
import io
import math
import textwrap
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from .first_flags import FIRST_FLAGS

BASELINES = Path(__file__).parents[1] / "baselines"


class Flag(NamedTuple):
    """The declaration of one flag."""

    name: str
    kind: Any  # str, int, float, bool, list (split at commas), "repeated", or a tuple of choices.
    default: Any
    help: str
    needs: str = ""  # When the flag applies, if not always.
    brief: bool = True  # Whether `--help` explains it, or only names it.
    minimum: float | None = None
    recorded: bool = True  # False for an order, which a repeat of the run must not give again.


Groups = Mapping[str, Sequence[Flag]]


class Options:
    """One command line's flags. Each binary has its own, so none is global."""

    def __init__(self, groups: Groups, arguments: Sequence[str], known_only: bool = False) -> None:
        self.flags = {flag.name: flag for group in groups.values() for flag in group}
        self._arguments, self._values = arguments, flags.FlagValues()
        for flag in self.flags.values():
            _define(flag, self._values)
        self._read: set[str] = set()
        self._defaults = {name: self._values[name].default for name in self.flags}
        self.applied: dict[str, Any] = {}
        self.replaced: dict[str, list[str]] = {}  # The values of flag files that were left out.
        try:
            _, *self.positional = self._values(["", *self._expanded(arguments)], known_only)
        except flags.Error as error:
            raise ValueError(f"{str(error).rstrip('.')}. See --help.") from error
        for name in filter(self.given, self.flags):
            if isinstance(value := self._values[name].value, float) and not math.isfinite(value):
                raise ValueError(f"--{name} is {value}; give a finite number.")

    def unread(self, only: Container[str] | None = None) -> "Options":
        """Returns the same command line, of which nothing has applied yet, or `only` some flags."""
        kept = [flag for flag in self.flags.values() if only is None or flag.name in only]
        return Options({"": kept}, self._arguments)

    def set_default(self, name: str, value: Any) -> None:
        """Changes a flag's default, for one that another flag decides."""
        self.flags[name] = self.flags[name]._replace(default=value)
        self._values.set_default(name, value)
        self._defaults[name] = value

    def given(self, name: str) -> bool:
        return bool(self._values[name].present)

    def take(self, name: str, default: Any = None) -> Any:
        """Returns a flag's value, which now counts as applied. `default` overrides its own."""
        if default is not None:
            self._defaults[name] = default
        value = self._values[name].value if self.given(name) or default is None else default
        self.settle(name, value)
        return value

    def take_given(self, group: Iterable[Flag]) -> dict[str, Any]:
        """Takes only the flags that the user gave, for a call that has its own defaults."""
        return {flag.name: self.take(flag.name) for flag in group if self.given(flag.name)}

    def settle(self, name: str, value: Any) -> None:
        """Records the value that a flag resolved to. None means that it does not apply."""
        self._read.add(name)
        if value is None:
            self.applied.pop(name, None)
        else:
            self.applied[name] = value

    def refuse_unused(self) -> None:
        """Refuses a flag that nothing read, or someone might publish a run they did not mean."""
        for flag in self.flags.values():
            if self.given(flag.name) and flag.name not in self._read:
                raise ValueError(
                    f"--{flag.name} has no effect here: it needs {flag.needs}. Leave it out, "
                    "of a flag file too, or change the other flags."
                )

    @property
    def recorded(self) -> dict[str, Any]:
        """What a run stores of `applied`. Adding a flag must not change that for an old command."""
        return {
            name: value
            for name, value in self.applied.items()
            if (name not in self.flags or self.flags[name].recorded)
            and (name in FIRST_FLAGS or value != self._defaults.get(name))
        }

    def as_flag_file(self) -> str:
        """Returns the recorded flags as the text of a flag file."""
        return "".join(f"{line}\n" for line in self.as_arguments(self.recorded))

    def as_arguments(self, values: Mapping[str, Any]) -> list[str]:
        named = (flag for flag in self.flags.values() if flag.name in values)
        return [line for flag in named for line in _lines(flag, values[flag.name])]

    def _expanded(self, arguments: Sequence[str]) -> list[str]:
        """Inserts the flag files' lines, less a repeated flag that the command line gives too."""
        repeated = [flag.name for flag in self.flags.values() if flag.kind == "repeated"]
        typed = {name_of(argument) for argument in arguments}.intersection(repeated)
        expanded: list[str] = []
        remaining = iter(arguments)
        for argument in remaining:
            if name_of(argument) != "flagfile":
                expanded.append(argument)
                continue
            path = find_flag_file(argument.partition("=")[2] or next(remaining, ""))
            for line in _arguments_in(path):
                if name_of(line) in typed:
                    self.replaced.setdefault(name_of(line), []).append(line.partition("=")[2])
                else:
                    expanded.append(line)
        return expanded


def peek(flag: Flag, arguments: Sequence[str]) -> Any:
    """Reads one flag that decides which others there are. The full parse names any mistake."""
    with contextlib.suppress(ValueError, OSError):
        return Options({"": [flag]}, arguments, known_only=True).take(flag.name)
    return flag.default


def name_of(argument: str) -> str:
    """Returns the name in `--name=value` or `--name`, and "" for anything else."""
    return argument[2:].partition("=")[0] if argument.startswith("--") else ""


def as_written(flag_file: str) -> dict[str, str]:
    """Reads any flag file as text. Repeated values are joined by `+`, and a switch has none."""
    values: dict[str, list[str]] = {}
    for line in filter(name_of, flag_file.splitlines()):
        values.setdefault(name_of(line), []).append(line.partition("=")[2])
    return {name: "+".join(each) for name, each in values.items()}


def _arguments_in(path: Path, within: tuple[Path, ...] = ()) -> list[str]:
    """Reads a flag file and those that it names, in UTF-8 where absl would use the locale."""
    if path.resolve() in within:
        raise ValueError(f"The flag file {path} includes itself. Remove that --flagfile.")
    arguments = []
    for line in map(str.strip, path.read_text("utf-8-sig").split("\n")):
        if name_of(line) == "flagfile":
            inner = find_flag_file(line.partition("=")[2])
            arguments += _arguments_in(inner, (*within, path.resolve()))
        elif line and not line.startswith(("#", "//")):
            arguments.append(line)
    return arguments


def find_flag_file(name: str) -> Path:
    """Finds the user's file, or else the packaged baseline of that name."""
    path = Path(name).expanduser()
    if not path.exists() and path.parent.parts[-1:] in ((), ("baselines",)):
        path = BASELINES / path.name
    if not name or not path.exists():
        known = ", ".join(sorted(baseline.name for baseline in BASELINES.glob("*.flags")))
        raise FileNotFoundError(
            f"--flagfile={name} does not exist. Give a path, or one of {known}."
        )
    return path


def among(group: Iterable[Flag], *names: str) -> list[Flag]:
    """Picks flags that another binary declares. They keep its order, which run.flags follows."""
    return [flag for flag in group if flag.name in names]


def with_defaults(groups: Groups, **defaults: Any) -> Groups:
    return {
        title: [flag._replace(default=defaults.get(flag.name, flag.default)) for flag in group]
        for title, group in groups.items()
    }


def help_text(groups: Groups, full: bool) -> str:
    lines = []
    for title, group in groups.items():
        lines.append(f"\n{title}:")
        for flag in (flag for flag in group if full or flag.brief):
            default = "" if flag.default is None or flag.kind is bool else f"={flag.default}"
            choices = f"{', '.join(flag.kind)}. " if isinstance(flag.kind, tuple) else ""
            needs = f" Needs {flag.needs}." if full and flag.needs else ""
            lines.append(_wrapped(f"--{flag.name}{default}", f"{choices}{flag.help}{needs}"))
        if others := [f"--{flag.name}" for flag in group if not (full or flag.brief)]:
            lines.append(_wrapped("and", " ".join(others), width=4))
    return "\n".join(lines)


def _wrapped(name: str, text: str, width: int = 30) -> str:
    indent = " " * (width + 2)
    return textwrap.fill(f"  {name:{width - 1}} {text}", 100, subsequent_indent=indent)


def _define(flag: Flag, values: flags.FlagValues) -> None:
    name, default, text = flag.name, flag.default, flag.help
    if isinstance(flag.kind, tuple):
        flags.DEFINE_enum(name, default, flag.kind, text, flag_values=values)
        return
    defines: dict[Any, Any] = {
        str: flags.DEFINE_string,
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        bool: flags.DEFINE_bool,
        list: flags.DEFINE_list,
        "repeated": flags.DEFINE_multi_string,
    }
    bound = {} if flag.minimum is None else {"lower_bound": flag.minimum}
    defines[flag.kind](name, default, text, flag_values=values, **bound)


def _lines(flag: Flag, value: Any) -> list[str]:
    if flag.kind is bool:
        return [f"--{'' if value else 'no'}{flag.name}"]
    if flag.kind is list:
        cells = io.StringIO()
        csv.writer(cells, lineterminator="").writerow(value)
        value = cells.getvalue()
    # A flag is one line. Column names, which may have several, match whatever their spaces.
    values = value if flag.kind == "repeated" else [value]
    return [f"--{flag.name}={' '.join(str(each).splitlines())}" for each in values]
