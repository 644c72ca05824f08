"""A USI engine for tests: `usi_engine.py [FAULT MOVES]`.

It plays a legal move that follows from the position, and scores it 100 plus the moves so far. At
its `go` number MOVES it does FAULT instead: crash, hang, or any other word as its move. With MOVES
of 0 it does so at every `go`. The file `faulted` in its folder keeps a fault from coming twice.
With `slow` as its only argument, it sleeps for its byoyomi before each move.
"""

import random
import shlex
import sys
import time
from pathlib import Path

import cshogi


def opponent(*arguments):
    """Its name in `selfplay.opponent`."""
    return "usi:" + shlex.join([sys.executable, __file__, *map(str, arguments)])


def answer(position):
    board = cshogi.Board()
    board.set_position(position)
    move = cshogi.move_to_usi(random.Random(position).choice(list(board.legal_moves)))
    print(f"info depth 1 score cp {100 + len(position.partition('moves')[2].split())} pv {move}")
    return move


def main(fault="", at="-1"):
    turns, position, marker = 0, "", Path("faulted")
    for line in sys.stdin:
        word, _, rest = line.strip().partition(" ")
        if word == "position":
            position = rest
        elif word != "go":
            print({"usi": "usiok", "isready": "readyok"}.get(word, ""), flush=True)
        elif at == "0" or ((turns := turns + 1) == int(at) and not marker.exists()):
            marker.touch()
            if fault == "crash":
                sys.exit(1)
            time.sleep(600) if fault == "hang" else print("bestmove", fault, flush=True)
        else:
            time.sleep(int(rest.split()[-1]) / 1000 if fault == "slow" else 0)
            print("bestmove", answer(position), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
