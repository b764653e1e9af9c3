"""Finds the libraries of Intel's packages, which lie outside the importable ones."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

CURE = (
    "Install Ferrule with its sycl extra, in a virtual environment on x86-64 Linux: "
    'pip install ".[sycl]".'
)


def library(package: str, name: str) -> Path | None:
    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        return None
    paths = (Path(str(file.locate())).resolve() for file in files if file.name == name)
    return next(filter(Path.exists, paths), None)
