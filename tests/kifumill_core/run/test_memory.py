"""What cannot fit is refused, under whichever limit is the tightest."""

from pathlib import Path

import pytest

from kifumill.launch.launcher import Plan, launch, memory_needs
from kifumill_core.config.loading import load_config
from kifumill_core.replay.window import Window
from kifumill_core.run.memory import WINDOW_POSITION_BYTES
from kifumill_core.system import memory
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.memory import Limit, memory_limit, require_memory

CONFIGS = Path(__file__).parents[3] / "configs"
GIB = 2**30


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)


def machine_of(monkeypatch, gibibytes):
    monkeypatch.setattr(memory, "memory_limit", lambda: Limit(gibibytes * GIB, "this machine"))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000"}),
        ("0::/", {"memory.max": "5000"}),
        ("4:memory:/host/side\n3:cpu:/\n0::/", {"memory/memory.limit_in_bytes": "5000"}),
    ],
    ids=["a group above", "a container", "version 1 in a container"],
)
def test_a_control_groups_limit_binds(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == (5000, "the job or container (its cgroup)")


def test_a_slurm_jobs_grant_binds(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert memory_limit(tmp_path).holder == "this machine"
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "30")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert memory_limit(tmp_path).size == 120 << 20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert memory_limit(tmp_path) == (100 << 20, "the Slurm job (--mem)")


def test_the_estimate_for_a_position_is_what_the_window_takes():
    small, large = (sum(each.nbytes for each in Window(size)._ring) for size in (1000, 2000))
    assert large - small == 1000 * WINDOW_POSITION_BYTES


@pytest.mark.parametrize(
    ("name", "workers", "overrides", "gibibytes"),
    [
        ("cpu", 1, [], 1),
        ("gpu", 1, [], 8),
        ("gpu", 8, [], 16),
        ("cluster", 0, [], 40),  # as trainer.sbatch asks
        ("cluster", 1, ["learner.enabled=false"], 12),  # a task of workers.sbatch
    ],
)
def test_the_shipped_configs_fit_their_machines(monkeypatch, name, workers, overrides, gibibytes):
    machine_of(monkeypatch, gibibytes)
    plan = Plan(load_config(CONFIGS / f"{name}.toml", overrides), Path(), "", -1, [-1] * workers)
    assert memory_needs(plan)
    require_memory(memory_needs(plan), workers + 1)


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (["learner.max_window=30_000_000"], "window of 30,000,000 .* lower learner.max_window"),
        (["worker.cache_mb=5000"], "cache, but this machine has 8.6 GB: lower worker.cache_mb"),
        (["worker.games=4096", "search.simulations=2000"], "8,192 search trees .* worker.games"),
        (["learner.max_window=15_000_000", "worker.cache_mb=2000"], "needs 1[01].* GB"),
    ],
    ids=["window", "caches", "trees", "each fits alone"],
)
def test_what_cannot_fit_is_refused_before_a_run_is_made(tmp_path, monkeypatch, overrides, remedy):
    machine_of(monkeypatch, 8)
    monkeypatch.setattr("kifumill.launch.launcher.require_learner", lambda *_: None)
    monkeypatch.setattr("kifumill.launch.progress.start_logging", lambda *_, **__: None)
    plan = Plan(
        load_config(None, overrides), tmp_path / "run", "tcp://127.0.0.1:*", -1, [-1, -1], 1
    )
    with pytest.raises(KifumillError, match=remedy):
        launch(plan)
    assert not plan.folder.exists()
