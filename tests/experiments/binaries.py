"""Ways to run the binaries, and a small table for them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
OWN = "tests.experiments.own_code"
PARTS = "tests.experiments.own_parts"


def visits(classes=("well", "ill", "=gone")):
    """Two features of very different scales, which decide the label."""
    x = np.random.default_rng(0).normal(size=(150, 2))
    label = np.digitize(x[:, 0] - x[:, 1], [0.0, 1.0][: len(classes) - 1])
    return pd.DataFrame(
        {
            "client": np.repeat(["007", "7", "NA", "north", "solo"], [50, 40, 35, 24, 1]),
            "age": (50 + 10 * x[:, 0]).round(1),
            "dose": (x[:, 1] / 1000).round(6),
            "label": np.array(classes)[label],
        }
    )


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def refusal(main, capsys, arguments):
    """The one line with which a binary ends."""
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    line = capsys.readouterr().err.splitlines()[-1]
    assert stop.value.code == 1 and line.startswith("Error: ")
    return line


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **pipes | options)
