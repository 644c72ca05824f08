"""The text formats by extension, for whatever reads a file of games."""

from collections.abc import Callable, Iterable, Iterator

from kifumill_core.formats.text.csa.reader import read_csa
from kifumill_core.formats.text.jkf import read_jkf
from kifumill_core.formats.text.kif.reader import read_kif
from kifumill_core.formats.text.kifu import Fault, Kifu
from kifumill_core.formats.text.usi_lines import read_usi_lines

TEXT_READERS: dict[str, Callable[[Iterable[str]], Iterator[Kifu | Fault]]] = {
    ".csa": read_csa,
    ".kif": read_kif,
    ".kifu": read_kif,
    ".ki2": read_kif,
    ".ki2u": read_kif,
    ".jkf": read_jkf,
    ".sfen": read_usi_lines,
    ".usi": read_usi_lines,
}
"""Each takes a file's lines, as `text.decode_lines` gives them, and holds one game at a time."""
