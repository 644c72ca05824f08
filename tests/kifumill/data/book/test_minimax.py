"""Backing up, against a search of every line that ends at its first repeated position."""

import random

import numpy as np

from kifumill.data.book.graph import ENTRY, LEAF, MOVE, UNPLAYABLE, UNSCORED
from kifumill.data.book.minimax import ENDLESS, back_up, best_lines

FOUL = 32000


def reference(book, in_check, line):
    """For the side to move at the end of `line`. A book is a list of (child, score) for each."""
    entry = line[-1]
    earlier = [ply for ply in range(len(line) - 3, -1, -2) if line[ply] == entry]
    if earlier:
        if all(in_check[each] for each in line[earlier[0] :: 2]):
            return FOUL
        return -FOUL if all(in_check[each] for each in line[earlier[0] + 1 :: 2]) else 0
    return max(
        -reference(book, in_check, [*line, child]) if is_scored(book, child) else score
        for child, score in book[entry]
        if child != UNPLAYABLE
    )


def is_scored(book, entry, seen=()):
    return (
        entry >= 0
        and entry not in seen
        and any(
            (child != UNPLAYABLE and score != UNSCORED) or is_scored(book, child, (*seen, entry))
            for child, score in book[entry]
        )
    )


def both_can_check_for_ever(book, in_check):
    left = {entry for entry in range(len(book)) if in_check[entry]}
    for _ in book:
        left = {entry for entry in left if any(child in left for child, _ in book[entry])}
    return bool(left)


def random_book(rng):
    """Even entries are Black's, but for a rare move to a position with the colours swapped."""
    size, inner, checks = rng.randint(2, 9), rng.uniform(0.4, 0.95), rng.uniform(0, 0.7)

    def move(entry):
        score = UNSCORED if rng.random() < 0.1 else rng.choice([-30000, *range(-4, 5), 30000])
        if rng.random() > inner:
            return UNPLAYABLE if rng.random() < 0.1 else LEAF, score
        others = range(size) if rng.random() < 0.03 else range(1 - entry % 2, size, 2)
        return rng.choice(others), score

    book = [
        [move(entry) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3]))] for entry in range(size)
    ]
    in_check = [rng.random() < checks for _ in book]
    return random_book(rng) if both_can_check_for_ever(book, in_check) else (book, in_check)


def solve(book, in_check):
    entries = np.zeros(len(book), ENTRY)
    entries["end"], entries["in_check"] = np.cumsum([len(each) for each in book]), in_check
    entries["first"][1:] = entries["end"][:-1]
    moves = [(entry, *move, 1) for entry, moves in enumerate(book) for move in moves]
    return back_up(entries, np.array(moves, MOVE))


def test_random_books_get_the_scores_of_the_reference():
    rng, decided_by_the_rule_on_checks = random.Random(0), 0
    for _ in range(2000):
        book, in_check = random_book(rng)
        scores = solve(book, in_check).scores.tolist()
        assert scores == [
            reference(book, in_check, [entry]) if is_scored(book, entry) else UNSCORED
            for entry in range(len(book))
        ], (book, in_check)
        decided_by_the_rule_on_checks += scores != solve(book, False).scores.tolist()
    assert decided_by_the_rule_on_checks > 100


def test_a_cycle_is_a_draw_for_the_side_that_has_nothing_better():
    book = [[(1, 500), (LEAF, -100)], [(0, 70), (LEAF, -20)]]
    solution = solve(book, False)
    assert solution.scores.tolist() == [0, 0]
    assert best_lines(solution)[0].tolist() == [ENDLESS, ENDLESS]


def test_a_side_that_checks_must_take_its_way_out():
    book = [[(1, 500), (LEAF, -100)], [(0, 70)]]
    solution = solve(book, [False, True])
    assert solution.scores.tolist() == [-100, 100]
    assert best_lines(solution)[1][0] == 1
    assert solve([[(1, 500)], [(0, 70)]], [False, True]).scores.tolist() == [-FOUL, FOUL]


def test_the_best_move_makes_progress_where_another_goes_round_for_the_same_score():
    book = [[(1, 0), (3, 0)], [(0, 0), (LEAF, -300)], [(LEAF, 200)], [(2, 0)]]
    solution = solve(book, False)
    lengths, best_moves = best_lines(solution)
    assert solution.scores.tolist() == [200, -200, 200, -200]
    assert (lengths.tolist(), best_moves[0]) == ([3, 4, 1, 2], 1)
