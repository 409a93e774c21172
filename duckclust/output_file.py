"""Atomic replacement of an output file."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds. An existing file keeps its permissions."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"the output directory {path.parent} does not exist; create it first")
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a regular file; pass another output path")
    # Only the user can enter this directory, so the content is private until it has the target's permissions.
    with tempfile.TemporaryDirectory(dir=target.parent) as directory:
        yield (temporary_path := Path(directory, path.name))
        if target.exists():
            _copy_permissions(target, temporary_path)
        temporary_path.replace(target)


def _copy_permissions(source: Path, destination: Path) -> None:
    if os.name == "posix":
        with suppress(OSError):  # Setting the group requires membership, and setting the owner requires root.
            shutil.chown(destination, group=source.stat().st_gid)
            shutil.chown(destination, user=source.stat().st_uid)
    shutil.copystat(source, destination)  # Unlike copymode, includes access control lists.
    os.utime(destination)
