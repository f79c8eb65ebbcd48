"""Packaging. BUILD_NOTES.md says why TFF itself is an extra."""

import re
from pathlib import Path

from setuptools import find_packages, setup

# TFF 0.87.0's own requirements, except that jax may be 0.4.13: PyPI has no jaxlib 0.4.14.
TFF_REQUIREMENTS = [
    "absl-py>=1.0,<2",
    "attrs~=23.1",
    "cachetools~=5.3",
    "dm-tree==0.1.8",
    "dp-accounting==0.4.3",
    "google-vizier==0.1.11",
    "googleapis-common-protos==1.61.0",
    "grpcio~=1.46",
    "jax>=0.4.13,<0.4.15",
    "jaxlib>=0.4.13,<0.4.15",
    "ml-dtypes==0.2.*",
    "numpy~=1.25",
    "portpicker~=1.6",
    "scipy~=1.9.3",
    "tensorflow==2.14.*",
    "tensorflow-model-optimization==0.7.5",
    "tensorflow-privacy==0.9.0",
    "tqdm~=4.64",
    "typing-extensions==4.5.*",
]
OWN_REQUIREMENTS = [
    "filelock>=3.30",
    "matplotlib>=3.7",
    "networkx>=3.1",
    "pandas>=2.1,<3",
    "pillow>=10.1",
    "psutil>=5.9",
    "scikit-learn>=1.3",
]
BINARIES = ["emnist", "timeseries", "text", "convert", "sweep", "report", "evaluate", "benchmark"]
ROOT = Path(__file__).parent
(VERSION,) = re.findall('__version__ = "(.*)"', (ROOT / "tff_fl/__init__.py").read_text("utf-8"))

setup(
    name="tff-fl",
    version=VERSION,
    description="Federated training of Keras models that are larger than their clients, on TFF",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10,<3.12",
    # The binaries install inside tff_fl, so that the package claims no name as common as theirs.
    packages=[
        *find_packages(include=["tff_fl", "tff_fl.*"]),
        "tff_fl.experiments",
        *(f"tff_fl.experiments.{name}" for name in find_packages("experiments", ["publish"])),
    ],
    package_dir={"tff_fl": "tff_fl", "tff_fl.experiments": "experiments"},
    package_data={
        "tff_fl": ["py.typed", "__init__.pyi"],
        "tff_fl.experiments": ["baselines/*.flags"],
    },
    install_requires=TFF_REQUIREMENTS + OWN_REQUIREMENTS,
    extras_require={
        "tff": ["tensorflow-federated==0.87.0"],
        "hub": ["huggingface-hub>=0.26,<1", "safetensors>=0.4"],  # For examples/resnet18.
        "ray": ["ray==2.52.1"],
        "dev": [
            "hypothesis",
            "mkdocs>=1.6,<2",
            "mkdocstrings-python",
            "mypy==1.10.1",
            "pymdown-extensions<11",  # mkdocstrings 1.0 fails with 12.
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools",
            "uv",
            "wheel",
        ],
    },
    entry_points={
        "console_scripts": [f"tff-fl-{name}=tff_fl.experiments.{name}:main" for name in BINARIES]
    },
)
