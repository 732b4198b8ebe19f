"""Saving never costs the user a file, and what an earlier release saved still opens."""

import contextlib
import json
import os
import resource
import stat
from pathlib import Path

import pytest
import torch

import fxfuse
from fxfuse.tools.compare import baseline, formats
from tests.tools.sample import sample


@contextlib.contextmanager
def files_limited_to(size):
    """Writing beyond it fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("suffix", formats.WRITERS)
def test_a_failed_save_leaves_the_old_file_and_nothing_else(suffix, tmp_path):
    old = tmp_path / f"old{suffix}"
    old.write_text("precious")
    for path in (old, tmp_path / f"new{suffix}"):
        with pytest.raises(OSError, match=path.name), files_limited_to(100):
            sample().save(path)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "precious"


def test_an_interrupted_save_does_too(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (old := tmp_path / "r.md").write_text("precious")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sample().save(old)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "precious"


def test_links_and_permissions_are_as_after_a_plain_write(tmp_path):
    (tmp_path / "runs").mkdir()
    real, link, plain = tmp_path / "runs" / f"{'r' * 250}.json", tmp_path / "latest.json", tmp_path / "plain"
    link.symlink_to(real.relative_to(tmp_path))
    plain.touch()
    sample("first").save(link)
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    os.utime(real, (0, 0))
    sample("second").save(link)
    assert link.is_symlink() and formats.load(real) == sample("second")
    assert stat.S_IMODE(real.stat().st_mode) == 0o640 and real.stat().st_mtime > 0


def test_a_read_only_file_is_refused(tmp_path, monkeypatch):
    (old := tmp_path / "r.md").write_text("precious")
    old.chmod(0o444)
    if os.geteuid() == 0:  # who may write to anything
        monkeypatch.setattr(os, "access", lambda path, mode: bool(os.stat(path).st_mode & stat.S_IWUSR))
    with pytest.raises(PermissionError):
        sample().save(old)
    assert old.read_text() == "precious"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "r.csv")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        sample().save(pipe)
        assert reader.read().startswith(b"label,") and pipe.is_fifo()


def test_a_program_that_changes_directory_leaves_the_caller_where_it_was(tmp_path, monkeypatch):
    def wander(x):
        os.chdir(tmp_path.parent)
        return x.sin() + 1

    monkeypatch.chdir(tmp_path)
    assert fxfuse.explain(wander, (torch.ones(8),)).kernels and Path.cwd() == tmp_path


@pytest.mark.parametrize("name", ["0.1.0-cpu.json", "0.1.0-gpu.json"])
def test_a_report_of_an_earlier_release_opens_whole(name):
    """Both were saved by that release: a real run on a CPU, and `sample()`, which has a GPU run's parts."""

    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items() if key != "format")
        return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new

    path = Path(__file__).parent / "saved" / name
    report = formats.load(path)
    assert within(json.loads(path.read_text()), json.loads(formats.to_json(report)))
    assert baseline.regressions(report, report) == []
    assert report.setup.subject in str(report) and report.setup.subject in formats.markdown(report)
