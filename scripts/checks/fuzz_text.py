"""The text readers' part of fuzz.py: damaged records must give faults or legal games."""

import atexit
import io
import json
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kifumill.data.book.frontier import choose_next
from kifumill.data.book.given import take_in
from kifumill.data.book.graph import BookGraph
from kifumill.data.book.roots import add_roots
from kifumill.data.book.writing import BookText
from kifumill.data.positions.kinds import KINDS
from kifumill.data.positions.text_games import kifu_plies
from kifumill_core.formats.books.book_moves import book_entries
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.huffman import HCP
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.formats.text.kifu_import import from_kifus
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.records.legality import check_game
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import decode_lines

Mutate = Callable[[bytes, random.Random], bytes]

EMPTY_ROW = "|" + " ・" * 9 + "|\n"
DIAGRAM = f"""後手の持駒：飛 歩十八
| ・ ・ ・ ・v玉 ・ ・ ・v杏|一
{EMPTY_ROW * 7}| 馬 ・ ・ 金 玉 金 ・ ・ ・|九
先手の持駒：金
"""


def jkf_move(piece: str, target: int, origin: int = 0, **more: object) -> dict[str, object]:
    places = {"to": target, "from": origin}
    squares = {key: {"x": at // 10, "y": at % 10} for key, at in places.items() if at}
    return {"move": {"piece": piece, **squares, **more}, "comments": ["*評価値=30"]}


def jkf_records() -> list[str]:
    board: list[list[dict[str, object]]] = [[{} for _ in range(9)] for _ in range(9)]
    board[4][0], board[4][8] = {"color": 1, "kind": "OU"}, {"color": 0, "kind": "OU"}
    diagram = {"preset": "OTHER", "data": {"color": 0, "board": board, "hands": [{"KI": 1}, {}]}}
    moves = [jkf_move("FU", 76, 77, color=0), jkf_move("FU", 34, 33)]
    moves += [jkf_move("KA", 22, 88, promote=True), jkf_move("GI", 0, 31, same=True)]
    records = [
        {"header": {"最大手数": "256"}, "moves": [{}, *moves, {"special": "TORYO"}]},
        {"initial": diagram, "moves": [{}, jkf_move("KI", 55)]},
        {"initial": {"preset": "7_L"}, "moves": [{}, jkf_move("KI", 52, relative="L")]},
    ]
    return [json.dumps(record, ensure_ascii=False) + "\n" for record in records]


SAMPLES = {
    ".csa": [
        "V2.2\nN+a\n'Max_Moves:4\nPI\n+\n+7776FU,T1\n'** 30 -3334FU\n-3334FU\n'*#評価値=-5\n"
        "+8822UM\n-3122GI\n/\n",
        "PI82HI22KA\n-\n-5162OU,'v=0.400,r=0.410,100,5162OU,70B,5354FU,30C\n"
        "+7776FU,'10,7776FU,9,2726FU,1\n%TORYO\n",
        "P-51OU\nP+59OU53FU00KI\nP-00AL\n+\n+0052KI\n%TSUMI\n",
    ],
    ".kif": [
        "手合割：平手\n1 ７六歩(77) (0:01/0:00:01)\n**対局 評価値 -詰 7\n2 ３四歩(33)\n備考：a\n"
        "3 ２二角成(88)\n4 同　銀(31)\n5 ４五角打\n6 投了\n変化：5手\n5 ６五角打\n",
        f"{DIAGRAM}後手番\n1 ５五飛打\n2 ５八金(49)\n*反則手にて終局\n",
    ],
    ".ki2": [
        "手合割：香落ち\n△３四歩 ▲７六歩 △８八角不成\n**評価値=9\n▲同　銀 △５二金左 ▲４五角\n"
        "まで6手で下手の勝ち\n",
        f"{DIAGRAM}▲５八金右 △５二玉 ▲６八金直 △１二成香 ▲５七金打\n",
    ],
    ".jkf": jkf_records(),
    ".sfen": [
        "position startpos moves 7g7f 3c3d 8h2b+ 3a2b B*4e resign\n",
        "sfen 4k4/9/4P4/9/9/9/9/9/4K4 b G2r2b3g4s4n4l17p 1 moves G*5b\n",
    ],
}
# What the readers give a meaning to, in any of the formats.
TOKENS = [*"0159+-/%'*,:|(){}[]\"\n 同打成左直▲△", "00", "99999999999", "まで", "変化", "null"]


def damaged(samples: list[str], mutate: Mutate, rng: random.Random) -> bytes:
    """One or two records, harmed in their characters, their lines or their bytes."""
    text = "".join(rng.choices(samples, k=rng.choice((1, 2))))
    encoding = rng.choice(("utf-8", "utf-8", "cp932", "utf-16"))
    if rng.random() < 0.2:
        return mutate(text.encode(encoding), rng)
    parts = text.splitlines(keepends=True) if rng.random() < 0.3 else list(text)
    stock = rng.choice((TOKENS, parts.copy()))
    for _ in range(rng.choice((1, 2, 5))):
        at = rng.randrange(len(parts) + 1)
        new = rng.choice(stock) * rng.choice((0, 0, 1, 1, 1, 1, 1, 30))
        parts[at : at + rng.randrange(2)] = [new]
    return "".join(parts).encode(encoding)


def read(extension: str, data: bytes) -> None:
    records = list(TEXT_READERS[extension](decode_lines(io.BytesIO(data), "fuzz")))
    for kifu in records:
        if not isinstance(kifu, Fault):  # as `convert` reads it
            list(kifu_plies(kifu, KINDS[extension], HCP, SCALE, 0.8))
    found = list(from_kifus(iter(records)))
    for each in found:
        if not isinstance(each, Fault):
            try:
                check_game(each.game())
            except KifumillError as error:
                raise AssertionError("the reader gave an illegal game") from error
    if any(isinstance(each, Fault) for each in found):
        raise KifumillError("damage")


BOOK = """#YANEURAOU-DB2016 1.00
sfen lnsgkgsnl/1r5b1/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL b - 1
7g7f 3c3d 45 20 310 #本線
2g2f none none none
sfen lnsgkgsnl/1r5b1/ppppppppp/9/9/2P6/PP1PPPPPP/1B5R1/LNSGKGSNL w - 2
//
3c3d none -9 0 1
sfen 4k4/9/4P4/9/9/9/9/9/4K4 b G2r2b3g4s4n4l17p 0
G*5b resign 31999 1 1
"""


def read_book(path: Path, data: bytes) -> None:
    """As `book --from`, through the kernels, and with every move written again."""
    path.write_bytes(data)
    given = take_in(path, graph := BookGraph())
    written = b"".join(BookText(graph, given).blocks()).decode()
    entries = list(book_entries(written.split("\n")))
    assert not any(isinstance(each, Fault) for each in entries), "the written book is damaged"
    assert sum(len(each.moves) for each in entries) == len(graph.moves), "a move was lost"
    choose_next(graph, add_roots(graph, None), 4)


def text_cases(mutate: Mutate) -> dict[str, tuple[Callable[..., bytes], Callable[[bytes], None]]]:
    for extension, samples in SAMPLES.items():
        read(extension, "".join(samples).encode())  # or no damage would reach the later lines
    scratch = tempfile.TemporaryDirectory(prefix="kifumill-fuzz-")
    atexit.register(scratch.cleanup)
    read_given = partial(read_book, Path(scratch.name, "x.db"))
    read_given(BOOK.encode())
    return {"book --from": (partial(damaged, [BOOK], mutate), read_given)} | {
        extension: (partial(damaged, samples, mutate), partial(read, extension))
        for extension, samples in SAMPLES.items()
    }
