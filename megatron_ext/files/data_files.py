"""A user's texts, in blocks or whole. The file may be compressed, joined or a pipe."""

from collections.abc import Iterator

from megatron_ext.errors import UsageError
from megatron_ext.files.compression import READ_ERRORS, decompressed
from megatron_ext.files.text import open_text, require_unicode

BLOCK_CHARACTERS = 2**16


def read_data(path: str) -> str:
    return "".join(text_blocks(path))


def text_blocks(path: str, size: int = BLOCK_CHARACTERS) -> Iterator[str]:
    """Every line ending becomes a newline."""
    line = 1
    previous = "\n"
    try:
        with open(path, "rb") as file, open_text(decompressed(path, file)) as text:
            while block := text.read(size):
                _require_text(path, block, line)
                line += block.count("\n")
                # In joined files, any line can start with a byte-order mark.
                yield (previous + block).replace("\n\ufeff", "\n")[1:]
                previous = block[-1]
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {path}: {reason}.") from error


def _require_text(path: str, block: str, first_line: int) -> None:
    require_unicode(path, block, first_line)
    if "\0" in block:
        line = first_line + block.count("\n", 0, block.index("\0"))
        raise UsageError(f"{path}, line {line} holds a zero byte. Save it as UTF-8 text.")
