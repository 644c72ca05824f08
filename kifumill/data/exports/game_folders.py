"""An export in a format with one game to a file, which makes a folder of several games."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from kifumill.data.output import draft_of, remove, sync_file
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import sync_folder
from kifumill_core.system.versioned_json import read_stored, write_stored

LIST_FORMAT = 1


class ExportedFiles(msgspec.Struct):
    """The files that an export or a conversion has put into a folder."""

    format: int
    run: str
    """The id of the run, or a digest of the files, that they were made from."""
    digests: list[str]
    """Of the files' contents."""


def write_apart(path: Path, records: Iterable[bytes], run_id: str) -> None:
    """One game becomes the file `path`. Several make it a folder of numbered files.

    The user did not name those files. So a folder is replaced only if each file in it is as an
    export of this run left it, or is written again just as it is.
    """
    with draft_of(path) as draft:
        earlier = _digests_in(path)
        exported = _exported(path, run_id)
        foreign = {name: digest for name, digest in earlier.items() if digest not in exported}
        draft.mkdir()
        whole, written = draft, []
        for number, record in enumerate(records, 1):
            game = draft / f"{number:06d}{path.suffix}"
            written.append(digest := _digest(record))
            if foreign.pop(game.name, digest) != digest:
                raise _not_ours(path, game.name)
            with game.open("wb") as file:
                file.write(record)
                sync_file(file)
            whole = game if number == 1 else draft
        # The folder may have been given more files while the draft was written.
        late = (name for name, digest in _digests_in(path).items() if earlier.get(name) != digest)
        if other := next(iter(foreign), None) or next(late, None):
            raise _not_ours(path, other)
        sync_folder(draft)
        if whole == draft:  # with the old files too, which a crash at this point would leave
            digests = sorted({*written, *earlier.values()})
            write_stored(_list_path(path), ExportedFiles(LIST_FORMAT, run_id, digests))
        _replace(path, whole)
        if whole != draft:
            _list_path(path).unlink(missing_ok=True)


def _list_path(folder: Path) -> Path:
    """Beside the folder, where it does not get among the games."""
    return folder.with_name(f".{folder.name}.exported.json")


def _exported(folder: Path, run_id: str) -> set[str]:
    listed = read_stored(_list_path(folder), ExportedFiles, LIST_FORMAT)
    return set(listed.digests) if listed and listed.run == run_id else set()


def _digests_in(folder: Path) -> dict[str, str]:
    """By name. Raises KifumillError at anything that no export can have written."""
    digests, ours = {}, re.compile(rf"\d{{6,}}{re.escape(folder.suffix)}")
    for each in sorted(folder.iterdir()) if folder.is_dir() else ():
        if not (ours.fullmatch(each.name) and each.is_file()):
            raise KifumillError(f"{folder} is a folder with other files in it: choose another name")
        digests[each.name] = _digest(each.read_bytes())
    return digests


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _not_ours(folder: Path, name: str) -> KifumillError:
    return KifumillError(
        f"{folder / name} was changed or has another source, and would be lost: "
        "choose another name, or move the folder away"
    )


def _replace(path: Path, new: Path) -> None:
    """A rename does not replace a folder, so the old one steps aside first."""
    aside = path.with_name(f".{path.name}.partial.old")
    remove(aside)
    try:
        if path.exists():
            path.rename(aside)
        new.rename(path)
    finally:
        if aside.exists() and not path.exists():
            aside.rename(path)
    remove(aside)
