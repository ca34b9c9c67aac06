import errno
import json
import os
import stat
from pathlib import Path

import pytest

import kfuse
from kfuse.interop.driver.reporting import save_json
from kfuse.report import KernelReport, Submission
from kfuse.report.history import History

REPORT = kfuse.Report(History())


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := Path("old.html")).write_text("precious")
    return file


def test_a_link_and_permissions_survive(old):
    old.chmod(0o640)
    Path("link.html").symlink_to(old)
    REPORT.save_html("link.html")
    assert old.read_text(encoding="utf-8").startswith("<!DOCTYPE html>")
    assert (stat.S_IMODE(old.stat().st_mode), Path("link.html").is_symlink()) == (0o640, True)
    assert sorted(map(str, Path().iterdir())) == ["link.html", "old.html"]


def test_a_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        REPORT.save_html("pipe")
        assert pipe.read().endswith(b"</html>\n")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent/page.html", "'absent/page.html': its folder does not exist"),
        ("old.html/page.html", "its folder does not exist"),
        (Path(), "it names a folder"),
        ("", "it names a folder"),
        ("old.html/", "it names a folder"),
        ("x" * 300, "too long"),
        ("a\0b", "null"),
        (None, "not to NoneType"),
        (1, "not to int"),
    ],
)
def test_a_bad_path_is_an_error_that_changes_nothing(path, cause, old):
    with pytest.raises(kfuse.Error, match=cause):
        REPORT.save_html(path)
    assert (list(Path().iterdir()), old.read_text()) == ([old], "precious")


def test_a_read_only_file_is_kept(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: path.is_dir())  # root may write whatever the mode says
    with pytest.raises(kfuse.Error, match="the file is read-only"):
        REPORT.save_html(old)
    assert old.read_text() == "precious"


def test_a_full_disk_loses_nothing(old, monkeypatch):
    def write_half(path, text, encoding):
        path.write_bytes(text[:100].encode(encoding))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(kfuse.Error, match=r"'old\.html': No space left"):
        REPORT.save_html(old)
    assert (list(Path().iterdir()), old.read_text()) == ([old], "precious")


def test_the_json_of_a_long_run_is_its_dictionary():
    history, kernel = History(), KernelReport("k", (0,), ("k",), (1, 1, 1), (1, 1, 1), "its IR", "its PTX")
    for submission in [Submission(1, (kernel,))] * 10_003:
        history.add(submission)
    report = kfuse.Report(history)
    save_json(report, Path("report.json"))
    saved = json.loads(Path("report.json").read_text())
    assert saved == report.to_dict()
    assert [(each["llvm_ir"], each["ptx"]) for each in saved["kernels"]] == [("its IR", "its PTX")] * 10_003
