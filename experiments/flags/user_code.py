"""Imports the user's code that flags name, and traces an error back to its line there."""

import inspect
import pkgutil
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tff_fl

_named_files: set[Path] = set()  # Of the functions and classes that were imported here.
_USERS_MISTAKES = (ValueError, TypeError, OSError, ImportError, FloatingPointError, RuntimeError)
_LONGEST_MESSAGE = 900
_NOT_THE_USERS = (
    Path(tff_fl.__file__).parent,
    Path(__file__).parents[1],
    Path(sysconfig.get_path("stdlib")),
)
# How AutoGraph, TensorFlow and Ray quote a stack in a message.
_QUOTED_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in ')
_FAILED_OP = re.compile(r"\[\[.*?\{\{node ([^}]+)\}\}")


def import_function(flag: str, name: str) -> Callable[..., Any]:
    """Imports the function or class that `--flag` names as `package.module:Name`."""
    if str(Path.cwd()) not in sys.path:  # An installed command does not look there by itself.
        sys.path.append(str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError | AttributeError)
        fix = " Give package.module:Name, in the current folder or on PYTHONPATH."
        raise ImportError(
            f"--{flag}={name} cannot be imported: {type(error).__name__}: {error}."
            + (fix if is_absent else "")
        ) from error
    if not inspect.isroutine(function) and not inspect.isclass(function):
        raise TypeError(
            f"--{flag}={name} is a {type(function).__name__}. Name a function or a class."
        )
    if file := getattr(inspect.getmodule(function), "__file__", None):
        _named_files.add(Path(file))
    return function


def one_line(error: Exception) -> str:
    """Puts an error into one line, which starts with its place in the user's code, if any."""
    text, place = getattr(error, "message", None) or str(error), _users_place(error)
    if "in user code:" in text or "Detected at node" in text:  # A stack trace, with the cause last.
        text = text.strip().rpartition("\n\n")[2].strip().splitlines()[-1]
    text = re.sub(r"\{\{function_node \w+\}\}|\[Op:tff_fl_\w+\]", "", text)
    if not isinstance(error, _USERS_MISTAKES):
        text = text if re.match(r"\w+Error: ", text) else f"{type(error).__name__}: {text}"
        text += "" if place else " (--traceback shows where.)"
    return (f"{place}: " if place else "") + textwrap.shorten(text, _LONGEST_MESSAGE)


def _users_place(error: BaseException) -> str | None:
    """Finds the innermost line of the user's code in an error, or in its cause if it has one."""
    if error.__cause__ and (place := _users_place(error.__cause__)):
        return place
    stack = traceback.extract_tb(error.__traceback__)
    frames = [(frame.filename, frame.lineno) for frame in stack]
    frames += _QUOTED_FRAME.findall(str(error))
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
    for op_name in _FAILED_OP.findall(str(error)):
        # TensorFlow has started, if an op has failed.
        from tff_fl._internal.autograph import place_of

        frames += filter(None, [place_of(op_name)])
    own = [f"{file}, line {line}" for file, line in frames if _is_users(Path(file))]
    return own[-1] if own else None


def _is_users(file: Path) -> bool:
    if file in _named_files:  # Wherever it is installed.
        return True
    return (
        file.is_file()
        and not file.name.startswith("__autograph_generated_file")
        and not {"site-packages", "dist-packages"}.intersection(file.parts)
        and not any(file.is_relative_to(folder) for folder in _NOT_THE_USERS)
    )
