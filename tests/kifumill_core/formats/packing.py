"""Compressed files and archives, made in memory."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest
import zstandard

COMPRESSIONS = {
    ".gz": gzip.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".bz2": bz2.compress,
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}


def packed(ending: str, files: dict[str, bytes]) -> bytes:
    out = io.BytesIO()
    if ending == ".zip":
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    elif ending == ".7z":
        try:
            import libarchive
        except (OSError, AttributeError):
            pytest.skip("the system has no libarchive")
        with libarchive.custom_writer(out.write, "7zip") as archive:
            for name, data in files.items():
                archive.add_file_from_memory(name, len(data), data)
    else:
        with tarfile.open(fileobj=out, mode="w") as archive:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    compress = COMPRESSIONS.get(ending.replace(".tgz", ".gz").removeprefix(".tar"), bytes)
    return compress(out.getvalue())
