import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from generator.evaluators.onnx.tensorrt_cache import EngineCache


class Builder:
    def __init__(self):
        self.found_timings = []

    def __call__(self, folder):
        timings = folder / "kernels.timing"
        self.found_timings.append(timings.exists())
        timings.write_text("timings")
        (folder / "net.engine").write_bytes(bytes(1000))


def use(cache, model, build):
    with cache.engine(model, build) as folder:
        assert [path.name for path in folder.iterdir()] == ["net.engine"]
        return folder


def test_engines_are_told_apart_by_model_and_toolchain_and_timings_by_toolchain(tmp_path):
    build, first, second = Builder(), *(EngineCache(tmp_path, 10_000, gpu) for gpu in "AB")
    uses = [(first, b"1"), (first, b"2"), (first, b"1"), (second, b"1")]
    assert len({use(cache, model, build) for cache, model in uses}) == 3
    assert build.found_timings == [False, True, False]


def test_many_workers_build_once_and_then_load_together(tmp_path):
    build, loading = Builder(), threading.Barrier(12)

    def worker(_):
        with EngineCache(tmp_path, 10_000, "A").engine(b"model", build) as folder:
            loading.wait(timeout=60)
            return (folder / "net.engine").stat().st_size

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(worker, range(12))) == [1000] * 12
    assert len(build.found_timings) == 1


def test_the_least_recently_used_engines_go_first(tmp_path):
    cache, build = EngineCache(tmp_path, 2500, "A"), Builder()
    old, idle = use(cache, b"old", build), use(cache, b"idle", build)
    os.utime(old, (1, 1))
    os.utime(idle, (2, 2))
    use(cache, b"old", build)
    new = use(cache, b"new", build)
    assert set(old.parent.iterdir()) == {old, new}


def test_an_engine_that_is_being_loaded_is_not_evicted(tmp_path):
    cache, build = EngineCache(tmp_path, 0, "A"), Builder()
    with cache.engine(b"busy", build) as busy:
        assert not use(cache, b"other", build).exists()
        assert (busy / "net.engine").exists()
    assert not busy.exists()


def test_a_failed_build_or_load_leaves_no_engine(tmp_path):
    cache, build = EngineCache(tmp_path, 10_000, "A"), Builder()

    def crash(folder):
        build(folder)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        use(cache, b"model", crash)
    assert not list(tmp_path.rglob("*.engine"))
    with pytest.raises(RuntimeError), cache.engine(b"model", build):
        raise RuntimeError
    assert not list(tmp_path.rglob("*.engine"))
