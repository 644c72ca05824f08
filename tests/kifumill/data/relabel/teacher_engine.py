"""A USI engine for tests: `teacher_engine.py [FAULT WHEN]`.

Its score is a checksum of the position. FAULT is `crash`, `hang`, `silent` (no score), `bound`
(only a bound) or `twice` (it answers twice). WHEN is N for each process's Nth `go`, `always`, or
text that the `position` command must hold. Each `go` is noted in the file `asked`. With `breaks`,
it is silent from its Nth `go` on, if there is a file `broken`.
"""

import os
import shlex
import sys
import time
import zlib
from pathlib import Path

import cshogi

REPLIES = {"usi": "option name Threads type spin default 1\nusiok", "isready": "readyok"}


def model(*arguments):
    return "usi:" + shlex.join([sys.executable, __file__, *map(str, arguments)])


def score_of(sfen):
    return zlib.crc32(cshogi.Board(sfen).sfen().rpartition(" ")[0].encode()) % 20001 - 10000


def answer(board, fault):
    if fault == "crash":
        sys.exit("out of cheese")
    time.sleep(60 * (fault == "hang"))
    move = cshogi.move_to_usi(next(iter(board.legal_moves)))
    for _ in range(1 + (fault == "twice")):
        if fault not in ("silent", "bound"):
            print(f"info depth 1 score cp {score_of(board.sfen())} pv {move}")
        if fault != "silent":
            print(f"info depth 2 score cp 7 lowerbound pv {move}")
        print("bestmove", move, flush=True)


def main(fault="", when="never"):
    board, position, turns = cshogi.Board(), "", 0
    for line in sys.stdin:
        word, _, rest = line.strip().partition(" ")
        if word == "position":
            board.set_position(position := rest)
        elif word == "go":
            turns += 1
            with Path("asked").open("a") as notes:
                print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), rest, file=notes)
            is_due = turns == int(when) if when.isdigit() else when == "always" or when in position
            if fault == "breaks" and is_due and Path("broken").exists():
                fault, when = "silent", "always"
            answer(board, fault if is_due else "")
        else:
            print(REPLIES.get(word, ""), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
