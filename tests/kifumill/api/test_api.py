import itertools
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import cshogi
import numpy as np
import onnxruntime
import psutil
import pytest
from cshogi import dlshogi

import kifumill
from kifumill import KifumillError, Position
from kifumill_core.shogi.notation import START_SFEN
from tests.models import foreign_model

SFENS = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()
MATE_IN_3 = "9/4k4/9/4P4/9/9/9/9/4K4 b 2G2r2b2g4s4n4l17p 1"
MATED = "4k4/4G4/4P4/9/9/9/9/9/4K4 w - 1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("api") / "model.onnx"
    path.write_bytes(foreign_model(recurrent=True).SerializeToString())
    return path


@pytest.fixture(scope="module")
def engine(model):
    """Its own files hold another model and other settings by the time that a test has it."""
    own, config = model.with_name("own.onnx"), model.with_name("own.toml")
    own.write_bytes(model.read_bytes())
    config.write_text("search.simulations = 9\nworker.threads = 1")
    with kifumill.Engine(own, config=config, settings={"worker.batch_size": 4}) as engine:
        own.write_bytes(foreign_model(seed=1, recurrent=True).SerializeToString())
        config.write_text("search.simulations = 2")
        yield engine


def by_cshogi(session, sfen, moves=()):
    """The value and the policy, with none of our code."""
    board, history = cshogi.Board(sfen), np.zeros((1, 16), np.int32)
    for move in moves:
        history = np.roll(history, 1)
        history[0, 0] = 1 + dlshogi.make_move_label(board.move_from_usi(move), board.turn)
        board.push_usi(move)
    input1, input2 = np.zeros((1, 62, 9, 9), np.float32), np.zeros((1, 57, 9, 9), np.float32)
    dlshogi.make_input_features(board, input1[0], input2[0])
    inputs = {"input1": input1, "input2": input2, "history": history}
    logits, value = session.run(["output_policy", "output_value"], inputs)
    weights = {
        cshogi.move_to_usi(move): np.exp(logits[0, dlshogi.make_move_label(move, board.turn)])
        for move in board.legal_moves
    }
    total = sum(weights.values())
    return value.item(), {move: weight / total for move, weight in weights.items()}


@pytest.mark.slow
def test_evaluate_gives_the_models_own_answers_for_each_form_of_position(engine, model):
    session, position = onnxruntime.InferenceSession(model), Position()
    asked = [(sfen, (sfen,)) for sfen in SFENS[:100]]
    for ply in range(19):
        position.push(position.legal_moves()[ply % 7])
        moves = [cshogi.move_to_usi(code) for code in position.move_codes]
        asked.append((position.copy(), (START_SFEN, moves)))
    asked.append(("startpos moves 7g7f", (START_SFEN, ["7g7f"])))
    answers = engine.evaluate(given for given, _ in asked)
    for answer, (_, plain) in zip(answers, asked, strict=True):
        value, policy = by_cshogi(session, *plain)
        assert answer.value == pytest.approx(value, abs=1e-5)
        assert answer.policy == pytest.approx(policy, abs=1e-5)
        assert answer.policy[answer.move] == max(answer.policy.values())


def test_search_finds_a_mate_and_knows_when_a_game_is_over(engine):
    repeated = "startpos moves" + " 5i5h 5a5b 5h5i 5b5a" * 3
    mate, mated, drawn, plain = engine.search([MATE_IN_3, MATED, repeated, SFENS[0]], 50)
    assert (mate.move, mate.value, mate.policy[mate.move]) == (
        Position(MATE_IN_3).find_mate(),
        1,
        1,
    )
    assert (mated, drawn) == ((None, 0, {}), (None, 0.5, {}))
    assert sorted(plain.policy) == sorted(Position(SFENS[0]).legal_moves())
    assert sum(plain.policy.values()) == pytest.approx(1)
    assert [plain] == list(engine.search(SFENS[0], 50)) != list(engine.search(SFENS[0], 5))


def test_positions_are_read_only_as_they_are_needed(engine):
    assert len(list(itertools.islice(engine.evaluate(itertools.repeat(START_SFEN)), 100))) == 100
    assert list(engine.evaluate([])) == []


def test_a_bad_position_is_named_after_the_answers_before_it(engine):
    answers = engine.evaluate([*SFENS[:70], "9/9 b -", START_SFEN])
    assert len(list(itertools.islice(answers, 70))) == 70
    with pytest.raises(KifumillError, match=r"position 70 .*2 ranks"):
        next(answers)
    with pytest.raises(KifumillError, match="not int"):
        list(engine.evaluate([1]))
    with pytest.raises(KifumillError, match="simulations is 0"):
        engine.search(SFENS, 0)


@pytest.mark.slow
def test_after_an_interrupt_answers_are_in_step_and_from_the_same_model_and_settings(
    engine, monkeypatch
):
    def interrupt(kind):
        raise KeyboardInterrupt

    wanted = list(engine.evaluate(SFENS[1]))
    monkeypatch.setattr(engine._service, "receive", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(engine.evaluate(SFENS[0]))
    assert list(engine.evaluate(SFENS[1])) == wanted
    assert engine._simulations == 9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gets_its_own_answers_and_leaves_the_parents_engine_alone(engine):
    def ask(sfens):
        return [answer for sfen in sfens for answer in engine.evaluate(sfen)]

    def in_fork():
        with engine:
            assert ask(SFENS[:30]) == wanted[:30]

    wanted, service = ask(SFENS[:60]), engine._service
    fork = multiprocessing.get_context("fork").Process(target=in_fork, daemon=True)
    with engine._lock:  # as when another thread is in a call
        fork.start()
    for _ in range(600):
        assert ask(SFENS[30:35]) == wanted[30:35]
        fork.join(0.2)
        if not fork.is_alive():
            break
    assert (fork.exitcode, ask(SFENS[:60]), engine._service) == (0, wanted, service)


@pytest.mark.slow
def test_a_missing_model_is_one_line_and_leaves_no_process(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(KifumillError, match=r"absent\.onnx"):
        kifumill.Engine(tmp_path / "absent.onnx")
    assert psutil.Process().children() == before


SCRIPT = """
import threading
import generator
import kifumill

def notebook_cell():
    totals = kifumill.generate("a", games=3, model={model!r}, settings={{"selfplay.max_plies": 8}})
    with kifumill.Engine("a") as engine:
        (answer,) = engine.search(["startpos"], simulations=8)
    import trainer
    games = list(kifumill.read_games("a"))
    print(totals.games, len(games), len(answer.policy), generator.OWNER, trainer.OWNER)
    try:
        list(engine.evaluate("startpos"))
    except kifumill.KifumillError as error:
        print(error)

threading.Thread(target=notebook_cell).start()
"""


@pytest.mark.slow
def test_both_work_off_the_main_thread_beside_a_users_own_modules(model, tmp_path, pytestconfig):
    for name in ("generator", "trainer"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'\n")
    path = os.pathsep.join([str(tmp_path), str(pytestconfig.rootpath)])
    command = [sys.executable, "-c", SCRIPT.format(model=str(model))]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert printed.decode().startswith("3 3 30 user user\nthis Engine is closed")
