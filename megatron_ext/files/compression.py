"""A data file's bytes, whether it is plain, gzip or zstd."""

import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ext.errors import UsageError, require

READ_ERRORS = (OSError, EOFError, zlib.error)
"""What reading a damaged file can raise."""

_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd")
_OTHER_ARCHIVES = {rb"PK\x03\x04": "zip", rb"BZh\d1AY": "bzip2", rb"\xfd7zXZ": "xz"}


def format_suffix(path: str | Path) -> str:
    """The suffix that names the content, as .csv in Rows.CSV.gz."""
    name = Path(Path(path).name.lower())
    if name.suffix in _COMPRESSED_SUFFIXES:
        name = Path(name.stem)
    return name.suffix


def decompressed(path: str | Path, file: io.BufferedReader) -> io.BufferedReader:
    head = file.peek(8)
    if head.startswith(b"\x1f\x8b"):
        return io.BufferedReader(gzip.GzipFile(fileobj=file))
    # A zstd file starts with a frame, or with a skippable one as pzstd writes them.
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        return io.BufferedReader(_ZstdStream(file))
    for magic, name in _OTHER_ARCHIVES.items():
        if re.match(magic, head):
            raise UsageError(f"{path} is a {name} file. Unpack it, or use gzip or zstd.")
    return file


class _ZstdStream(io.RawIOBase):
    """Unlike zstandard's own reader, this notices a file that was cut short."""

    def __init__(self, file: BinaryIO) -> None:
        self._zstandard = require("zstandard", "reading zstd files", extra="formats")
        self._decompressor = self._zstandard.ZstdDecompressor(max_window_size=2**31)
        self._file = file
        self._frame: Any = None
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)):
            if not self._decompress_more():
                return 0
        return count

    def _decompress_more(self) -> bool:
        """Refills `_ready`. Returns `False` at the end of the file."""
        if self._frame is None or self._frame.eof:
            left_over = self._frame.unused_data if self._frame else b""
            compressed = left_over or self._file.read(4096)
            if not compressed:
                return False
            self._frame = self._decompressor.decompressobj()
        else:
            compressed = self._file.read(4096)
            if not compressed:
                raise EOFError("the zstd data ends in the middle of a frame")
        try:
            self._ready = io.BytesIO(self._frame.decompress(compressed))
        except self._zstandard.ZstdError as error:
            raise OSError(error) from error
        return True
