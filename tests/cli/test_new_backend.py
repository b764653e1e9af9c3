import errno
import os
import shlex
import tomllib
from pathlib import Path

import pytest

from ferrule.cli import template

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy-backend"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tree(folder):
    """Each file's text, and None for each folder."""
    return {
        str(path.relative_to(folder)): path.read_text() if path.is_file() else None
        for path in folder.rglob("*")
    }


def test_the_example_is_the_template():
    for path, text in template.files("numpy").items():
        assert (EXAMPLE / path).read_text() == text, path


@pytest.mark.parametrize("folder", ["plain", "two/deep", "a b; $(c)", ".", "gone/../here"])
def test_it_writes_a_distribution_and_says_how_to_install_it(ferrule, tmp_path, folder):
    outcome = ferrule("new-backend", "my-npu_2", folder)
    assert outcome.status == 0
    written = (tmp_path / folder).resolve()
    assert tree(written) == {**template.files("my-npu_2"), "ferrule_my_npu_2": None}
    assert not list(tmp_path.rglob(".ferrule-*"))
    assert written.stat().st_mode == (written / "ferrule_my_npu_2").stat().st_mode or folder == "."
    project = tomllib.loads((written / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"ferrule.backends": {"my-npu_2": "ferrule_my_npu_2"}}
    assert not any("ferrule" in requirement for requirement in project["dependencies"])
    commands = [shlex.split(line) for line in outcome.out.splitlines()]
    assert ["pip", "install", "--editable", str(written)] in commands


def test_the_current_folder_is_filled_and_not_replaced(ferrule):
    ferrule("new-backend", "mine", ".")
    assert Path("pyproject.toml").exists()


MALFORMED = ["", "2x", "Npu", "a b", "a:0", "a.b", "../a", 'a"', "a\n", "é", "a_", "a--b", "a" * 41]
REFUSED = {
    **dict.fromkeys(MALFORMED, "cannot name a backend"),
    "class": "Python keyword",
    "auto": "pick a device",
    "cpu": "an installed backend",
    "taken": "the module ferrule_taken",
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_name_writes_nothing(ferrule, tmp_path, tmp_path_factory, monkeypatch, name):
    site = tmp_path_factory.mktemp("site")
    (site / "ferrule_taken.py").touch()
    monkeypatch.syspath_prepend(site)
    assert ferrule("new-backend", name, "out").failed_with(REFUSED[name])
    assert tree(tmp_path) == {}


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        *((name, "not an empty folder") for name in ("full", "full/README.md", "link", "loop")),
        ("full/README.md/below", "Not a directory"),
        ("new/" + "x" * 300, "too long"),
    ],
)
def test_nothing_is_overwritten(ferrule, tmp_path, folder, cause):
    Path("full").mkdir()
    Path("full/README.md").write_text("Mine.")
    Path("link").symlink_to("full")
    Path("loop").symlink_to("loop")
    before = tree(tmp_path)
    assert ferrule("new-backend", "mine", folder).failed_with(cause)
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), KeyboardInterrupt]
)
@pytest.mark.parametrize(
    ("folder", "method", "failing"),
    [("a/b", "write_text", 3), ("a/b", "rename", 1), (".", "write_text", 3), (".", "rename", 3)],
)
def test_a_failure_midway_leaves_nothing(
    ferrule, tmp_path, monkeypatch, folder, method, failing, error
):
    real, calls = getattr(Path, method), []

    def faulty(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == failing:
            raise error
        return real(*arguments, **keywords)

    monkeypatch.setattr(Path, method, faulty)
    outcome = ferrule("new-backend", "mine", folder)
    assert outcome.status == 130 if error is KeyboardInterrupt else outcome.failed_with("No space")
    assert tree(tmp_path) == {}
