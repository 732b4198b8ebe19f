"""Bytes on disk by key. Whatever is wrong with an entry or the disk, the result is a miss."""

import contextlib
import hashlib
import logging
import os
import re
import stat
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)
MOST_BYTES = 1 << 30  # of each kind: some 20,000 kernels, or several hundred whole models
_OURS = re.compile(r"([0-9a-f]{64}|\w+_[0-9a-f]{8}\.py)(\.\w+\.partial)?")  # nothing else is ever removed
_room: dict[Path, int] = {}  # what this process may write to each folder before it measures it again


def folder() -> Path:
    if chosen := os.environ.get("FXFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fxfuse")


def read(kind: str, key: str) -> bytes | None:
    try:
        with open(folder() / kind / digest(key), "rb") as file:
            status = os.fstat(file.fileno())
            # An entry is code that will run, so it must be one that nobody else could have written.
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            checksum, _, data = file.read().partition(b"\n")
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # the least recently used go first
    except OSError:
        return None
    return data if checksum == _checksum(key, data) else None


def write(kind: str, key: str, data: bytes) -> None:
    save(kind, digest(key), _checksum(key, data) + b"\n" + data)


def save(kind: str, name: str, data: bytes) -> Path | None:
    """Write a private file whole or not at all. Gives its path, or None if the disk would not take it."""
    path = folder() / kind / name
    try:
        for directory in (folder(), path.parent):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(partial, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
        _room[path.parent] = _room.get(path.parent, 0) - len(data)
        if _room[path.parent] < 0:
            _room[path.parent] = MOST_BYTES // 16
            _trim(path.parent)
    except OSError as error:
        log.info("not cached: %s", error)
        return None
    return path


def remove(kind: str, key: str) -> None:
    with contextlib.suppress(OSError):
        (folder() / kind / digest(key)).unlink()


def _trim(directory: Path) -> None:
    files = []
    for file in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # another process may be trimming too
            if _OURS.fullmatch(file.name):
                files.append((file.stat().st_mtime, file.stat().st_size, file.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > MOST_BYTES:
            Path(path).unlink(missing_ok=True)


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).hexdigest().encode()
