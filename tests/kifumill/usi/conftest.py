import queue
import threading

import pytest

from kifumill.usi.session import Session
from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.initial import random_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("usi") / "a model.onnx"
    path.write_bytes(random_model(NetworkSettings(blocks=1, channels=8), 1))
    return path


@pytest.fixture(scope="module")
def ask(model):
    commands, answers = queue.Queue(), queue.Queue()
    session = Session(model, Config(), -1, answers.put)
    thread = threading.Thread(target=session.serve, args=(iter(commands.get, None),), daemon=True)
    thread.start()

    def ask(*lines, until="bestmove"):
        for line in lines:
            commands.put(line)
        heard = [answers.get(timeout=300)]
        while not heard[-1].startswith(until):
            heard.append(answers.get(timeout=300))
        return heard

    ask("usi", "isready", until="readyok")
    yield ask
    commands.put("quit")
    thread.join()
