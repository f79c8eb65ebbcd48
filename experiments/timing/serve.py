"""A job's process. `race.py` starts it, with a release's folder first on the path."""

import gc
import importlib
import json
import os
import sys
from pathlib import Path

import tff_fl

from . import jobs


class _Dismissed(BaseException):
    """No handler takes this for a failure, or for a wish to save the run."""


def require_code_from(folder: Path) -> None:
    """An installed tff_fl would stand in for a missing module without a word."""
    for name, module in list(sys.modules.items()):
        is_ours = name.partition(".")[0] in ("tff_fl", "experiments")
        file = is_ours and getattr(module, "__file__", None)
        if file and not Path(file).resolve().is_relative_to(folder):
            sys.exit(f"{name} came from {file}, which is outside {folder}.")


def main() -> None:
    name, arguments, folder, binaries, configured = json.loads(sys.argv[1])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a binary prints is no answer.
    if "binary" in arguments:
        arguments["binary"] = f"{binaries}.{arguments['binary']}"
    importlib.import_module(binaries)
    if configured:
        gc.set_threshold(50_000)  # As the binaries do.
        tff_fl.runtime.configure_tensorflow()
    modules = 0

    def answer(**figures: float) -> None:
        nonlocal modules
        if len(sys.modules) != modules:
            modules = len(sys.modules)
            require_code_from(Path(folder))
        print(json.dumps(figures), file=answers, flush=True)
        if not sys.stdin.readline():
            raise _Dismissed

    try:
        getattr(jobs, name)(answer, **arguments)
    except _Dismissed:
        os._exit(0)  # Python takes over a second to take TensorFlow apart.


if __name__ == "__main__":
    main()
