"""Writing a user's files, at the paths that the user meant."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Like `Path.write_bytes`, except that a failure leaves the old file as it was.

    A symbolic link is followed, an old file's owner and permissions stay, and a read-only one is refused.
    """
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose, and must stay
        path.write_bytes(data)
        return
    final = Path(os.path.realpath(path))
    if final.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    if final.exists() and not os.access(final, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    partial = final.with_name(f".fxfuse-{secrets.token_hex(8)}.partial")
    # Nobody may open the new file who couldn't open the old. A first one's mode comes from the umask.
    mode = 0o600 if final.exists() else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if final.exists():
                _copy_access(final, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # a full disk may show only now
        os.replace(partial, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # the user knows no other name
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _copy_access(old: Path, new: Path) -> None:
    """As far as this user and this file system allow."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)  # the mode and any access control list


@contextlib.contextmanager
def keeping_directory() -> Iterator[None]:
    """Returns to the working directory afterwards, if there is still one to return to."""
    before = _directory()
    try:
        yield
    finally:
        if before is not None and _directory() != before and os.path.isdir(before):
            os.chdir(before)


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return None
