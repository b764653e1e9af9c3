"""What is known of the sources under test."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path


def commit(root: Path) -> str | None:
    """None without git, or where the files came without their history."""
    if not (root / ".git").exists():
        return None
    try:
        head, changes = _git(root, "rev-parse", "HEAD"), _git(root, "status", "--porcelain")
    except (OSError, subprocess.CalledProcessError):
        return None
    return head.strip() + (", with uncommitted changes" if changes else "")


def copy(root: Path, folder: Path) -> int:
    """Of all that git does not ignore. Gives its bytes."""
    names = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    files = [name for name in names if (root / name).is_file()]
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, folder / name)
    return sum((folder / name).stat().st_size for name in files)


def packages(root: Path) -> list[Path]:
    return [root / "core/ferrule", *sorted(root.glob("backends/*/ferrule_*"))]


def native_digest(root: Path) -> str:
    """Of the C++, which only packing compiles."""
    return digest([root / "backends/cpu/native", root / "backends/cpu/CMakeLists.txt"])


def digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        for file in (path, *sorted(path.rglob("*"))):
            if file.is_file() and "__pycache__" not in file.parts:
                total.update(bytes(file.relative_to(path)) + b"\0" + file.read_bytes())
    return total.hexdigest()


def _git(root: Path, *arguments: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True)
    return done.stdout
