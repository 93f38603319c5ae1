"""The disk cache: generated modules and compiled files, safe to share between processes.

Every write is a rename of a finished file, so a reader never sees half of one. If the cache is
read-only or full, new entries go to a private folder under the system's temporary one.
"""

from __future__ import annotations

import atexit
import errno
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from filelock import FileLock
from platformdirs import user_cache_path

from tilec import backends

FORMAT = "v1"

_UNWRITABLE = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST}
_STARTED = time.time()
_importing = threading.RLock()
_making: dict[object, threading.Lock] = {}

Item = TypeVar("Item")


def once(table: dict[object, Item], key: object, make: Callable[[], Item]) -> Item:
    """`table[key]`, which one thread makes if it is missing. Only the threads that want the same entry wait."""
    with _making.setdefault(key, threading.Lock()):
        if key not in table:
            table[key] = make()
        return table[key]


def cache_root() -> Path:
    """`TILEC_CACHE_DIR`, or the user's cache folder."""
    return Path(os.environ.get("TILEC_CACHE_DIR") or user_cache_path("tilec")).absolute()


def digest(parts: Iterable[object]) -> str:
    """A file name for `parts`, which must have a `repr` that is the same in every process."""
    return hashlib.sha256(repr(tuple(parts)).encode()).hexdigest()[:32]


@cache
def compiler_digest() -> str:
    """A hash of the compiler's own text.

    If a file was edited after this process started, the text may not be the code that runs. The result is then
    random, so that the process shares no entry with any other.
    """
    files = _compiler_files()
    text = b"".join(path.read_bytes() for path in files)
    edited = any(_STARTED <= path.stat().st_mtime <= time.time() for path in files)
    return uuid.uuid4().hex if edited or not files else hashlib.sha256(text).hexdigest()


def _compiler_files() -> list[Path]:
    """All that turns a checked program into code. The front end is absent, since keys hold the program itself."""
    package = Path(__file__).parent
    folders = [package / "ir", package / "analysis", package / "passes", Path(backends.__file__).parent]
    return sorted([*package.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))])


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` in one step if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        os.replace(draft, path)


def cached_file(key_parts: Iterable[object], suffix: str, build: Callable[[Path], object]) -> Path:
    """The file for `key_parts`. If it is missing or damaged, one process makes it with `build(path)`.

    `build` is given a path in an empty folder of its own, where it may leave other files.
    """
    name = digest(key_parts) + suffix
    try:
        return _entry(cache_root() / FORMAT / name, build)
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
    return _entry(_private_folder(os.getpid()) / name, build)


def find_file(key_parts: Iterable[object], suffix: str) -> Path | None:
    """The file that `cached_file` would give, if it needs no building."""
    path = cache_root() / FORMAT / (digest(key_parts) + suffix)
    return path if _intact(path) else None


def module_from_source(source: str) -> ModuleType:
    """Imports `source` from a file, because Triton and CuTe DSL read their kernels through `inspect`."""
    name = f"tilec_generated_{digest([source])}"
    with _importing:
        if name not in sys.modules:
            path = cached_file([source], ".py", lambda draft: draft.write_bytes(source.encode()))
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(path)
            try:
                exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def entries() -> list[Path]:
    """The cached files of this format."""
    return sorted(checksum.with_suffix("") for checksum in (cache_root() / FORMAT).glob("*.sha256"))


def clear() -> None:
    """Removes the compiled files of every format, and nothing else that the folder may hold."""
    for folder in cache_root().glob("v[0-9]*"):
        if folder.name[1:].isdigit():
            shutil.rmtree(folder)


def _entry(path: Path, build: Callable[[Path], object]) -> Path:
    if _intact(path):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(path.name + ".lock")):
        if not _intact(path):
            with replacing(path) as draft:
                build(draft)
            with replacing(_checksum_file(path)) as draft:
                draft.write_bytes(_checksum(path))
    return path


def _checksum_file(path: Path) -> Path:
    return path.with_name(path.name + ".sha256")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _intact(path: Path) -> bool:
    with suppress(OSError):
        return _checksum_file(path).read_bytes() == _checksum(path)
    return False


@cache
def _private_folder(process: int) -> Path:
    """Private to one process: cached code is executed, so it must not lie where others can write."""
    folder = tempfile.mkdtemp(prefix=f"tilec-{process}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
