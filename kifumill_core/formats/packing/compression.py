"""The content of xz, gzip, bzip2 and zstd files, in blocks.

Each format lets streams lie back to back, as `cat` and parallel compressors leave them. All of them
are read. A file that ends inside a stream raises EOFError, after all that it holds. Any other fault
raises the error of the format's library.
"""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from functools import partial

import zstandard

BLOCK = 1 << 18
_FEED = 1 << 14
_ZSTD_FEED = 1 << 10  # zstandard cannot bound its output, and this much gives at most 32 MB

Blocks = Iterator[bytes]


def _joined_blocks(
    new_decoder: Callable[[], lzma.LZMADecompressor | bz2.BZ2Decompressor],
    padding_unit: int,
    file: io.BufferedReader,
) -> Blocks:
    """After a stream may come zeros, in multiples of `padding_unit` bytes.

    `lzma.open` and `bz2.open` would stop in silence at those zeros, and at damage near the start of
    a later stream.
    """
    data = file.read1(_FEED)
    while True:
        decoder = new_decoder()
        yield decoder.decompress(data, BLOCK)
        while not decoder.eof:
            data = b""
            if decoder.needs_input and not (data := file.read1(_FEED)):
                raise EOFError
            yield decoder.decompress(data, BLOCK)
        zeros, data = _skip_zeros(decoder.unused_data, file)
        if zeros % padding_unit:
            raise ValueError("the padding after a stream is damaged")
        if not data:
            return


def _skip_zeros(data: bytes, file: io.BufferedReader) -> tuple[int, bytes]:
    """How many zeros lead `data` and then the file, and some bytes after them, if there are any."""
    zeros = 0
    while data := data or file.read1(_FEED):
        size, data = len(data), data.lstrip(b"\0")
        zeros += size - len(data)
        if data:
            break
    return zeros, data


def _gzip_blocks(file: io.BufferedReader) -> Blocks:
    """`read1` hands over all that lies before a fault, where `read` would lose a block."""
    if not file.peek(1):  # which gzip.open would take for a whole file with no content
        raise EOFError
    with gzip.open(file) as content:
        yield from iter(partial(content.read1, BLOCK), b"")


def _zstd_blocks(file: io.BufferedReader) -> Blocks:
    """zstandard's own stream reader takes a truncated file for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31`
    frame = decompressor.decompressobj()
    while data := (frame.eof and frame.unused_data) or file.read(_ZSTD_FEED):
        if frame.eof:
            frame = decompressor.decompressobj()
        yield frame.decompress(data)
    if not frame.eof:
        raise EOFError


COMPRESSIONS: dict[str, Callable[[io.BufferedReader], Blocks]] = {
    ".xz": partial(_joined_blocks, lzma.LZMADecompressor, 4),
    ".gz": _gzip_blocks,
    ".bz2": partial(_joined_blocks, bz2.BZ2Decompressor, 1),
    ".zst": _zstd_blocks,
}
"""By a file's ending. A block may be empty."""
