"""The files within a zip, a tar or a compressed file."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

_MOST_MEMBERS = 200  # an archive with more holds data
_COMPRESSED: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def members(file: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Each one's name and contents. Nothing if the file is no archive."""
    with file.open("rb") as stream:
        start = stream.read(8)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(file) as zipped:
            names = [each.filename for each in zipped.infolist() if not each.is_dir()]
            if len(names) <= _MOST_MEMBERS:
                yield from ((name, zipped.open(name)) for name in names)
    elif tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            entries = [each for each in tar if each.isfile()]
            for entry in entries if len(entries) <= _MOST_MEMBERS else ():
                if contents := tar.extractfile(entry):
                    yield entry.name, contents
    else:
        for magic, decompress in _COMPRESSED.items():
            if start.startswith(magic):
                yield "", decompress(file)
