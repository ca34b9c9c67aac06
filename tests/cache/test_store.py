"""The cache's files: what they hold, how they fail, how many there are, and the command that removes them."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kfuse
from kfuse.cache import Shelf, encoding, store
from kfuse.cli import main
from kfuse.frontends.kernel import Field, Kind, Parameter

SHELF = Shelf("test", Field, Kind, Parameter)


def only_file():
    (file,) = store.files()
    return file.path


def test_a_value_comes_back_with_its_types_and_counts_as_a_hit():
    parameter = Parameter("x\n\udc80", Kind.FLOAT, 4, 4, "float")
    value = {"bytes": [b"\n\0", b"", None, True, -(2**70)], (1, 2): (frozenset({3}), Field(1, 8), parameter)}
    before = kfuse.stats().disk_hits
    assert SHELF.fetch("key", lambda: value) is value
    assert repr(SHELF.fetch("key", pytest.fail)) == repr(value)
    assert SHELF.get("other key") is None
    assert kfuse.stats().disk_hits == before + 1


def test_an_entry_cannot_name_a_class_that_its_shelf_does_not():
    SHELF.put("key", Field(0))
    assert Shelf("test").get("key") is None


def test_no_truncated_or_altered_entry_is_read():
    SHELF.put("key", ("text", b"bytes"))
    path = only_file()
    whole = path.read_bytes()
    for k in range(len(whole)):
        for damaged in (whole[:k], whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :]):
            path.write_bytes(damaged)
            assert SHELF.get("key") is None
    assert SHELF.fetch("key", lambda: "again") == SHELF.get("key") == "again"


def test_an_entry_under_another_name_is_not_read():
    SHELF.put("one", 1)
    first = only_file()
    SHELF.put("two", 2)
    (second,) = {file.path for file in store.files()} - {first}
    first.replace(second)
    assert SHELF.get("two") is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_something_else_in_an_entrys_place_is_a_miss(make):
    SHELF.put("key", 1)
    (path := only_file()).unlink()
    make(path)
    assert SHELF.fetch("key", lambda: 2) == 2


def test_entries_are_private_and_one_that_others_could_write_is_not_read(cache):
    SHELF.put("key", 1)
    assert [each.stat().st_mode & 0o777 for each in (cache, store.folder(), only_file())] == [0o700, 0o700, 0o600]
    only_file().chmod(0o666)
    assert SHELF.get("key") is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("call", ["open", "replace"])
def test_a_failed_write_loses_nothing_and_leaves_nothing(monkeypatch, call, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        assert SHELF.fetch("key", lambda: 1) == 1
    assert not list(store.files())


def test_a_folder_that_cannot_be_made_only_turns_the_cache_off(cache):
    cache.write_text("a file")
    assert [SHELF.fetch("key", lambda k=k: k) for k in (1, 2)] == [1, 2]
    assert (main(["cache", "clear"]), cache.read_text()) == (0, "a file")


@pytest.mark.parametrize("setting", [("KFUSE_CACHE_MB", "0"), ("KFUSE_DUMP", "passes")])
def test_a_cache_that_is_off_is_neither_read_nor_written(monkeypatch, setting):
    SHELF.put("key", 1)
    monkeypatch.setenv(*setting)
    assert (SHELF.get("key"), SHELF.put("other", 2), len(list(store.files()))) == (None, 2, 1)


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("KFUSE_CACHE_MB", "2G")
    with pytest.raises(kfuse.Error, match="KFUSE_CACHE_MB is '2G'"):
        kfuse.Program.from_cuda("__global__ void k() {}")


def test_the_default_folder_is_the_platforms(monkeypatch, tmp_path):
    monkeypatch.delenv("KFUSE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative, so ignored")
    assert store.root() == tmp_path / ".cache/kfuse"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert store.root() == tmp_path / "xdg/kfuse"


def test_a_user_without_a_home_only_misses(monkeypatch):
    for name in ("KFUSE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    SHELF.put("key", b"value")
    assert SHELF.get("key") is None


def test_the_least_recently_used_go_when_the_cache_is_full(monkeypatch):
    monkeypatch.setenv("KFUSE_CACHE_MB", "1")
    for step in range(40):
        SHELF.put(step, bytes(100_000))
        for file in store.files():  # an hour passes
            os.utime(file.path, (file.last_used - 3600,) * 2)
        assert SHELF.get(0) is not None
        assert sum(file.nbytes for file in store.files()) <= 1 << 20
    assert [step for step in range(40) if SHELF.get(step)] == [0, *range(33, 40)]


def test_clear_removes_every_version_and_nothing_else(cache, tmp_path, capsys):
    SHELF.put("key", 1)
    name = only_file().name
    shutil.copytree(store.folder(), cache / f"kfuse-{'0' * 16}")
    shutil.copytree(store.folder(), tmp_path / "elsewhere")
    (cache / f"kfuse-{'1' * 16}").symlink_to(tmp_path / "elsewhere")
    (cache / "thesis").mkdir()
    others = [cache / name, cache / "thesis" / name, store.folder() / "notes.txt", tmp_path / "elsewhere" / name]
    for path in others:
        path.write_text("mine")

    assert main(["cache", "info"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert f"{cache} limit 1024 MiB in use 2 entries, 0.0 MiB other versions 1 entry, 0.0 MiB test 1 entry" in shown
    assert main(["cache", "clear"]) == 0
    assert "removed 2 entries" in capsys.readouterr().out
    assert not (cache / f"kfuse-{'0' * 16}").exists()
    assert SHELF.get("key") is None
    assert [path.read_text() for path in others] == ["mine"] * 4


def test_editing_kfuse_changes_the_version(tmp_path):
    shutil.copytree(Path(kfuse.__file__).parent, tmp_path / "kfuse", ignore=shutil.ignore_patterns("__pycache__"))
    script = "import runpy; print(runpy.run_path(__import__('sys').argv[1])['VERSION'])"

    def version():
        return subprocess.check_output([sys.executable, "-c", script, tmp_path / "kfuse/cache/installation.py"])

    before = version()
    assert version() == before
    with (tmp_path / "kfuse/fusion/cost.py").open("a") as file:
        file.write("\n")
    assert version() != before


def test_an_entry_is_json_and_raw_bytes():
    assert encoding.encode((1, b"raw")) == b'{"tuple":[1,{"bytes":[0,3]}]}\nraw'
