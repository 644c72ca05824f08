"""Model files that would crash a process, hang it or fill its memory."""

import os
from pathlib import Path

import onnx
import pytest

from kifumill_core.network.onnx import model_file, side_files
from kifumill_core.network.onnx.intake import read_model
from kifumill_core.network.onnx.trial import read_user_model
from kifumill_core.system.errors import KifumillError
from tests.models import crashing_model, foreign_model, needs_x86


@pytest.mark.slow
@needs_x86
def test_a_crash_of_the_runtime_becomes_one_line(tmp_path):
    (tmp_path / "m.onnx").write_bytes(crashing_model())
    with pytest.raises(KifumillError, match=r"m\.onnx: the model crashed ONNX Runtime \(Floating"):
        read_user_model(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["/dev/zero", "pipe", ".", "a\0b"])
def test_only_a_plain_file_is_read(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(KifumillError, match="not a plain file"):
        read_model(tmp_path / name)


@pytest.mark.parametrize("read", [read_model, read_user_model])
def test_a_model_over_the_limit_is_refused_unread(tmp_path, monkeypatch, read):
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(3 * 10**9)
    monkeypatch.setattr(Path, "read_bytes", pytest.fail)
    with pytest.raises(KifumillError, match="3,000,000,000 bytes, over the limit of 2,000,000,000"):
        read(tmp_path / "m.onnx")


def test_side_files_count_towards_the_limit(tmp_path, monkeypatch):
    onnx.save(foreign_model(), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", size)
    read_model(tmp_path / "m.onnx")
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", size - 100)
    monkeypatch.setattr(side_files, "load_external_data_for_tensor", pytest.fail)
    with pytest.raises(KifumillError, match="over the limit"):
        read_model(tmp_path / "m.onnx")
