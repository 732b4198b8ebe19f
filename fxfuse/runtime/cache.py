"""Bytes on disk by key. Whatever is wrong with an entry or the disk, the result is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import stat
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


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
        descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(partial, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
    except OSError as error:
        log.info("not cached: %s", error)
        return None
    return path


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).hexdigest().encode()
