"""Packaging. BUILD_NOTES.md describes the two stacks, and why pip leaves out TFF itself."""

import re
from pathlib import Path

from setuptools import find_packages, setup

# TFF 0.87.0's own requirements, except that jax may be 0.4.13: PyPI has no jaxlib 0.4.14.
DECLARED_STACK = [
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
    "pyarrow<26",  # Not TFF's. From 26 on it fails to import beside NumPy 1, and does not tell pip.
    "scipy~=1.9.3",
    "tensorflow==2.14.*",
    "tensorflow-model-optimization==0.7.5",
    "tensorflow-privacy==0.9.0",
    "tqdm~=4.64",
    "typing-extensions==4.5.*",
]
# What TFF's files import, at today's versions.
CURRENT_STACK = [
    "absl-py",
    "attrs",
    "cachetools",
    "dm-tree",
    "dp-accounting==0.6.0",  # 0.7 breaks TFF's private factories.
    "grpcio",
    "ml-dtypes",
    "numpy<2.6",  # 2.6 breaks TensorFlow 2.22.1.
    "portpicker",
    "scipy",
    "setuptools",  # For distutils, which tensorflow-model-optimization imports.
    "tensorboard",
    "tensorflow==2.22.*",
    "tensorflow-model-optimization>=0.8",
    "tensorflow-probability>=0.25",  # For the discrete noise of tensorflow-privacy.
    "tf-keras==2.22.*",
    "tqdm",
    "typing-extensions",
]
OWN_REQUIREMENTS = [
    "filelock>=3.30",
    "matplotlib>=3.7",
    "networkx>=3.1",
    "pandas>=2.1",
    "pillow>=10.1",
    "pip",  # tff-fl-install runs it.
    "psutil>=5.9",
    "pyarrow>=14.0.1",
    "scikit-learn>=1.3",
]
BINARIES = [
    "benchmark",
    "convert",
    "emnist",
    "evaluate",
    "gpu",
    "install",
    "recommend",
    "report",
    "sweep",
    "text",
    "timeseries",
]
ROOT = Path(__file__).parent
(VERSION,) = re.findall('__version__ = "(.*)"', (ROOT / "tff_fl/__init__.py").read_text("utf-8"))


def declared(*requirements: str) -> list[str]:
    return [f'{each}; python_version < "3.12"' for each in requirements]


def current(*requirements: str) -> list[str]:
    return [f'{each}; python_version >= "3.12"' for each in requirements]


setup(
    name="tff-fl",
    version=VERSION,
    description="Federated training of Keras models that are larger than their clients, on TFF",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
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
    install_requires=declared(*DECLARED_STACK) + current(*CURRENT_STACK) + OWN_REQUIREMENTS,
    extras_require={
        "tff": declared("tensorflow-federated==0.87.0"),
        "cuda": current("tensorflow[and-cuda]==2.22.*"),
        "hub": ["huggingface-hub>=0.26,<1", "safetensors>=0.4", "tokenizers>=0.20,<1"],
        "ray": declared("ray==2.52.1") + current("ray>=2.61,<2.62"),
        "dev": [
            "hypothesis",
            "mkdocs>=1.6,<2",
            "mkdocstrings-python",
            *declared("mypy==1.10.1"),
            *current("mypy"),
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
