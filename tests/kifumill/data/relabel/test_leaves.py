"""Leaves, children, side files and entered kings, against plain relabelling of cshogi's records."""

import lzma

import cshogi
import numpy as np
import pytest

from generator.evaluators.standin import StandIn
from generator.labelling.labeller import labelling_config
from kifumill.bench.relabel import bench_relabel
from kifumill.data.relabel import pieces
from kifumill.data.relabel.job import Relabel, relabel_with
from kifumill.data.relabel.outputs import read_mark
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.positions import HCPE, PSV
from kifumill_core.system.errors import KifumillError
from tests.kifumill.data.relabel.examples import (
    CONFIG,
    DATA,
    IMPOSSIBLE,
    MATED,
    SFENS,
    Failing,
    contents,
    hcpe3_games,
    read_hcpe3,
    records,
    run,
    saved,
)
from tests.kifumill_core.shogi.test_quiescence import MELEE, name, search

CAPTURE_MATES = "4k4/4g4/4R4/9/9/9/9/4L4/K8 b r2b3g4s4n3l18p 1"
GOLD_MATES = "4k4/9/4P4/9/9/9/9/9/4K4 b G2r2b3g4s4n4l17p 1"
ENTERED = "9/4K4/9/9/9/4k4/9/9/9 w 2r2b4g4s4n4l18p 1"
MAY_ENTER = "9/9/9/K8/9/4k4/9/9/9 b 2r2b4g4s4n4l18p 1"
LAYOUTS = {"psv": PSV, "hcpe": HCPE}
OPTIONS = {
    "replace": {"leaves": "replace"},
    "label": {"leaves": "label"},
    "expand": {"expand": 0.04},
    "expand by search": {"expand": 0.3, "simulations": 2},
    "side file": {"as_side_file": True, "leaves": "label", "keeps_entering_king": True},
    "all": {"leaves": "replace", "expand": 0.04, "as_hcpe3": True},
}


def ours(kind, sfens=SFENS):
    return records(kind, sfens).view(LAYOUTS[kind])


def board_of(record):
    board = cshogi.Board()
    (board.set_psfen if record.dtype == PSV else board.set_hcp)(record["position"].copy())
    return board


def names(made):
    return [name(board_of(record).sfen()) for record in made]


@pytest.fixture
def relabelled(tmp_path):
    def relabelled(made, **options):
        kind = "psv" if made.dtype == PSV else "hcpe"
        counts = run(saved(tmp_path, f"a.{kind}", made), **options).counts
        return np.fromfile(tmp_path / "out" / f"a.{kind}", made.dtype), counts

    return relabelled


@pytest.fixture
def policies(tmp_path):
    """The stand-in's, by way of hcpe3."""

    def policies(made):
        run(saved(tmp_path, "p.hcpe", made), as_hcpe3=True)
        return [ply[4] for ply in read_hcpe3(tmp_path / "out" / "p.hcpe3")]

    return policies


@pytest.fixture(scope="module")
def quiet():
    """Positions whose leaves are no mates, those leaves, and the plies to them."""
    found, leaves = search(SFENS)
    kept = np.flatnonzero(~found.ends_in_mate)
    assert {0, 1, 2, 3} <= set(found.plies[kept])
    return [SFENS[i] for i in kept], [leaves[i][0] for i in kept], found.plies[kept]


@pytest.mark.parametrize("kind", ["psv", "hcpe"])
def test_replace_writes_the_leaf_with_its_own_side_result_and_number(
    kind, quiet, relabelled, policies
):
    sfens, leaves, plies = quiet
    before, moved = ours(kind, sfens), plies > 0
    if kind == "psv":
        before["ply"][np.flatnonzero(moved)[:2]] = 0, 65535
    after, counts = relabelled(before, leaves="replace")
    assert names(after) == leaves and counts.leaves == moved.sum()
    assert after[~moved].tobytes() == relabelled(before)[0][~moved].tobytes()
    assert after.tobytes() == relabelled(after)[0].tobytes()
    if kind == "psv":
        assert (after["result"] == before["result"] * (-1) ** plies).all()
        numbers = np.minimum(before["ply"] + plies, 65535)
        assert (after["ply"] == np.where(before["ply"], numbers, 0)).all()
        assert not after["move"][moved].any()
    else:
        assert (after["result"] == before["result"]).all()
        for move, policy in zip(after["move"][moved], policies(after[moved]), strict=True):
            assert policy[move] == max(policy.values())


def test_label_changes_only_the_score_and_a_blend_takes_one_point_of_view(quiet, relabelled):
    before, sides = ours("psv", quiet[0]), (-1) ** quiet[2]
    wanted = before.copy()
    wanted["score"] = sides * relabelled(before, leaves="replace")[0]["score"]
    assert relabelled(before, leaves="label")[0].tobytes() == wanted.tobytes()
    mixed = 0.25 * wanted["score"] + 0.75 * before["score"]
    for leaves, side in (("label", 1), ("replace", sides)):
        after, _ = relabelled(before, leaves=leaves, blend=0.25)
        np.testing.assert_allclose(after["score"], side * mixed, atol=0.5)


@pytest.mark.parametrize("simulations", [0, 3])
def test_label_gives_a_game_the_scores_of_its_positions(simulations, tmp_path, relabelled):
    data, sfens = hcpe3_games(3)
    options = {"leaves": "label", "simulations": simulations}
    run(source := saved(tmp_path, "g.hcpe3", data), **options)
    before, after = read_hcpe3(source), read_hcpe3(tmp_path / "out" / "g.hcpe3")
    assert [ply[:3] + ply[4:] for ply in after] == [ply[:3] + ply[4:] for ply in before]
    singles, counts = relabelled(ours("hcpe", sfens), **options)
    assert [ply[3] for ply in after] == singles["score"].tolist() and counts.leaves > 10


@pytest.mark.parametrize("leaves", ["replace", "label"])
def test_mates_stay_where_they_are_and_cut_searches_are_counted(leaves, relabelled):
    before = ours("psv", [CAPTURE_MATES, MATED, MELEE, IMPOSSIBLE[0], MELEE])
    before["score"][2] = -31990
    after, counts = relabelled(before, leaves=leaves)
    before["score"][:2] = 31999, -32000
    assert after[:4].tobytes() == before[:4].tobytes()
    assert (counts.leaf_mates, counts.mates_kept, counts.leaf_searches_cut) == (2, 1, 1)
    mates = ours("hcpe", [CAPTURE_MATES, MATED])
    assert relabelled(mates, leaves=leaves)[0]["score"].tolist() == [30000, -30000]
    assert relabelled(mates, leaves=leaves, clip=900)[0]["score"].tolist() == [900, -900]


def test_a_handicap_leaf_keeps_its_pieces_out_of_play(relabelled):
    before = ours("psv", ["4k4/9/9/4p4/4P4/9/9/9/4K4 w - 1"])
    after, counts = relabelled(before, leaves="replace")
    assert (names(after), counts.bad_records) == (["4k4/9/9/9/4p4/9/9/9/4K4 b p"], 0)
    assert relabelled(after)[1].bad_records == 0


def test_hcpe3_gets_the_leaves_with_their_policies(quiet, tmp_path, relabelled, policies):
    before = ours("psv", quiet[0])
    run(saved(tmp_path, "g.psv", before), leaves="replace", as_hcpe3=True)
    run(saved(tmp_path, "h.psv", relabelled(before, leaves="replace")[0]), as_hcpe3=True)
    assert (tmp_path / "out/g.hcpe3").read_bytes() == (tmp_path / "out/h.hcpe3").read_bytes()


@pytest.mark.parametrize("kind", ["psv", "hcpe"])
def test_expand_follows_each_record_with_its_likely_children(kind, relabelled, policies):
    before, wanted = ours(kind, SFENS[:60]), []
    for parent, policy in enumerate(policies(ours("hcpe", SFENS[:60]))):
        wanted.append((parent, None))
        for move, visits in policy.items():
            (board := cshogi.Board(SFENS[parent])).push_move16(move)
            if visits > 0.05 * sum(policy.values()):
                wanted.append((parent, name(board.sfen())))
    after, counts = relabelled(before, expand=0.05, blend=0.5)
    is_child = np.isin(names(after), names(before), invert=True)
    parents, children = np.cumsum(~is_child)[is_child] - 1, after[is_child]
    made = set(zip(parents, names(children), strict=True))
    assert len(made ^ {pair for pair in wanted if pair[1]}) <= 2 < 50 < len(made)  # rounding
    assert (counts.children, counts.positions) == (len(children), len(after))
    assert after[~is_child].tobytes() == relabelled(before, blend=0.5)[0].tobytes()
    assert children.tobytes() == relabelled(children)[0].tobytes()
    if kind == "psv":
        assert not children["move"].any() and not children["result"].any()
        assert (children["ply"] == before["ply"][parents] + 1).all()
    else:
        assert (children["result"] == before["result"][parents]).all()
        for child in children:
            assert child["move"] in map(cshogi.move16, board_of(child).legal_moves)


@pytest.mark.parametrize("kind", ["psv", "hcpe"])
def test_expand_with_leaves_is_one_after_the_other(kind, relabelled):
    before = ours(kind)
    before["score"][:9] = 30000
    in_steps = relabelled(relabelled(before, expand=0.05)[0], leaves="replace")[0]
    assert relabelled(before, expand=0.05, leaves="replace")[0].tobytes() == in_steps.tobytes()


def test_children_that_are_mated_or_have_entered_are_left_out(relabelled):
    after, counts = relabelled(ours("psv", [GOLD_MATES]), expand=0.5, simulations=16)
    assert (len(after), counts.children_left_out) == (1, 1)
    after, counts = relabelled(ours("psv", [MAY_ENTER]), expand=0.01, keeps_entering_king=True)
    assert counts.children_left_out and counts.children == len(after) - 1 > 0
    assert all(board_of(child).king_square(cshogi.BLACK) % 9 > 2 for child in after)


def test_an_entered_king_keeps_its_record_at_the_outputs_scale(tmp_path, relabelled):
    before = ours("psv", [ENTERED, MAY_ENTER, "9/4K4/4p4/9/9/4k4/9/9/9 b 2r2b4g4s4n4l17p 1"])
    before["score"] = 1200
    after, counts = relabelled(before, keeps_entering_king=True, leaves="replace", clip=500)
    assert after[::2].tobytes() == before[::2].tobytes() and counts.entering_kings_kept == 2
    assert after[1] == relabelled(before)[0][1]
    run(tmp_path / "a.psv", keeps_entering_king=True, as_hcpe3=True)
    assert read_hcpe3(tmp_path / "out" / "a.hcpe3")[0][3] == round(1200 * SCALE / 600)


@pytest.mark.parametrize("kind", ["psv", "hcpe"])
def test_a_side_file_has_each_records_score_and_may_lie_beside_it(kind, tmp_path, relabelled):
    before = ours(kind, [*SFENS[:50], *IMPOSSIBLE])
    before["score"][0] = 31000
    wanted, _ = relabelled(before)
    source = saved(tmp_path, f"a.{kind}", before.tobytes() + b"cut")
    assert run(source, out=".", as_side_file=True).counts.bad_records == 4
    assert (tmp_path / f"a.{kind}.scores.i16").read_bytes() == wanted["score"].tobytes()
    assert source.read_bytes() == before.tobytes() + b"cut"


def test_another_inputs_unfinished_side_file_is_not_cleared_away(tmp_path, small_pieces):
    (tmp_path / "x").mkdir()
    run(saved(tmp_path, "a.psv", ours("psv")), as_side_file=True, part=(0, 2))
    with pytest.raises(KifumillError, match="half made from another input"):
        run(saved(tmp_path / "x", "a.psv", ours("psv")[:99]), out="../out", as_side_file=True)


def only_output(folder):
    (path,) = folder.glob("a.*")
    return path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_parts_threads_and_a_failure_change_nothing(options, tmp_path, monkeypatch, request):
    source = saved(tmp_path, "a.psv", ours("psv"))
    counts, wanted = run(source, out="whole", **options).counts, only_output(tmp_path / "whole")
    threaded = labelling_config(None, ["worker.threads=3", "worker.batch_size=4"], -1)
    relabel_with(Relabel([source], tmp_path / "threads", threaded, **options), StandIn())
    assert only_output(tmp_path / "threads") == wanted

    monkeypatch.setattr(pieces, "SAVE_SECONDS", 0)
    packed = saved(tmp_path, "a.psv.xz", lzma.compress(source.read_bytes()))
    job = Relabel([packed], tmp_path / "resumed", threaded, **options)
    with pytest.raises(RuntimeError):
        relabel_with(job, Failing(counts.positions * 9 // 10))
    resumed = relabel_with(job, StandIn())
    assert only_output(job.out) == wanted and resumed.counts == counts
    assert resumed.new_positions < counts.positions

    request.getfixturevalue("small_pieces")
    assert run(source, part=(1, 2), **options).waiting == 1
    assert run(source, part=(0, 2), **options).counts == counts
    assert only_output(tmp_path / "out") == wanted


def test_a_changed_option_makes_the_output_anew(tmp_path):
    source = saved(tmp_path, "a.psv", ours("psv", SFENS[:9]))
    leaves, shares = (
        [{"leaves": "replace"}, {"leaves": "label"}],
        [{"expand": 0.1}, {"expand": 0.2}],
    )
    for options in ({}, *leaves, *shares, {"keeps_entering_king": True}, {}):
        assert [run(source, **options).skipped, run(source, **options).skipped] == [0, 1]


def test_the_stored_sample_with_every_option_still_reads():
    mark = read_mark(DATA / "formats" / "relabel-mark-1-leaves.json")
    recipe = mark.recipe
    assert (recipe.leaves, recipe.expand, recipe.keeps_entering_king) == ("replace", 0.1, True)
    assert mark.counts.leaves and mark.counts.children


@pytest.mark.parametrize(
    ("file", "options", "complaint"),
    [
        ("a.psv", {"expand": 10}, "no share"),
        ("a.psv", {"expand": 0}, "no share"),
        ("a.psv", {"expand": float("nan")}, "no share"),
        ("a.psv", {"expand": 0.1, "leaves": "label"}, "own policy"),
        ("a.psv", {"as_hcpe3": True, "leaves": "label"}, "own policy"),
        ("a.psv", {"as_side_file": True, "leaves": "replace"}, "side file cannot"),
        ("a.psv", {"as_side_file": True, "expand": 0.1}, "side file cannot"),
        ("a.hcpe3", {"leaves": "replace"}, "holds games"),
        ("a.hcpe3", {"expand": 0.1}, "holds games"),
        ("a.hcpe3", {"as_side_file": True}, "holds games"),
        ("dual.psv", {"leaves": "replace"}, "second scores"),
    ],
)
def test_options_that_make_no_sense_are_refused(file, options, complaint, tmp_path):
    made = hcpe3_games(1)[0] if file == "a.hcpe3" else ours("psv", SFENS[:40])
    if file == "dual.psv":
        made["move"] = made["score"].view(np.uint16)
    source = saved(tmp_path, file, made)
    with pytest.raises(KifumillError, match=complaint):
        run(source, **options)
    assert list(contents(tmp_path)) == [source]


@pytest.mark.slow
def test_the_benchmark_takes_sfens_or_records(tmp_path):
    (sfens := tmp_path / "a.sfen").write_text("\n".join(SFENS[:20]))
    for file in (sfens, saved(tmp_path, "a.hcpe", ours("hcpe"))):
        assert bench_relabel(CONFIG, None, -1, 0, 0.05, "replace", file).positions >= 64
