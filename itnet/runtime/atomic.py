"""Atomic file replacement."""

import os
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX = ".itnet-tmp-"
# A lock may be invisible to other hosts of a network file system, so other targets' files must also be this old.
_ABANDONED_SECONDS = 3600


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block ends normally.

    The replacement keeps the mode and, where permitted, the owner of `path`. It and its directory entry are synced.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its parent directory does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it is not a regular file")
    prefix = f"{_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"
    _remove_abandoned_files(target.parent, prefix)
    temporary = target.with_name(f"{prefix}{os.urandom(6).hex()}{target.suffix}")
    try:
        temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        with _lock_file(temporary):
            yield temporary
            with open(temporary, "rb+") as file:
                if target.exists():
                    _copy_permissions(target.stat(), temporary)
                os.fsync(file.fileno())
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(target.parent)


@contextmanager
def _lock_file(path: Path) -> Iterator[bool]:
    """Yield whether an exclusive lock was acquired. The system releases it if the process is killed."""
    descriptor, is_locked = None, False
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
    try:
        yield is_locked
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _remove_abandoned_files(directory: Path, target_prefix: str) -> None:
    """Delete the temporary files of killed processes."""
    for path in directory.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            status = path.lstat()
            is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
            # An empty file may belong to a writer that has not acquired its lock yet.
            if is_old or (status.st_size and path.name.startswith(target_prefix)):
                with _lock_file(path) as is_unused:
                    if is_unused or (is_old and sys.platform == "win32"):
                        path.unlink()


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        # Only root may set the owner, but any member of a group may set the group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
    path.chmod(stat.S_IMODE(status.st_mode))


def _sync_directory(directory: Path) -> None:
    # Windows and some network file systems cannot sync a directory.
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
