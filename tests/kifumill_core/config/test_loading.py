import runpy
from pathlib import Path

import pytest

from kifumill_core.config import Config
from kifumill_core.config.loading import PATH_KEYS, default_config_path, load_config
from kifumill_core.config.schema import SETTINGS, as_toml
from kifumill_core.system.errors import KifumillError

ROOT = Path(__file__).parents[3]


def load_text(folder, text, encoding="utf-8"):
    (folder / "my.toml").write_bytes(text.encode(encoding))
    return load_config(folder / "my.toml")


@pytest.mark.parametrize("name", ["gpu", "cluster"])
def test_shipped_configs_load(name):
    assert load_config(ROOT / "configs" / f"{name}.toml").worker.batch_size >= 256


def test_the_built_in_config_is_the_cpu_file_and_no_config_is_the_defaults():
    assert load_config(default_config_path()) == load_config(ROOT / "configs" / "cpu.toml")
    assert load_config() == Config()


@pytest.mark.parametrize("name", ["gpu", "cluster"])
def test_the_gpu_configs_have_the_recipe_that_won_on_the_cpu(name):
    def recipe(config):
        search, selfplay, learner = config.search, config.selfplay, config.learner
        opening = selfplay.uniform_plies, selfplay.random_plies
        return search.q_scale, opening, learner.search_value_share, learner.value_horizon

    own, cpu = (load_config(ROOT / "configs" / f"{each}.toml") for each in (name, "cpu"))
    assert recipe(own) == recipe(cpu)


def test_the_reference_matches_the_settings():
    script = runpy.run_path(str(ROOT / "scripts" / "checks" / "config_reference.py"))
    written = script["PAGE"].read_text().partition(script["MARKER"])[2]
    assert written == script["reference"](), "run python scripts/checks/config_reference.py"


def test_every_default_is_valid_as_an_override():
    overrides = [f"{key}={as_toml(setting.default)}" for key, setting in SETTINGS.items()]
    assert load_config(None, overrides) == Config()


def test_overrides_beat_the_file_and_need_no_quotes():
    overrides = ["search.algorithm=puct", "search.simulations=1", " search.simulations = 1_000 "]
    config = load_config(ROOT / "configs" / "gpu.toml", [*overrides, "search.c_init=2"])
    assert (config.search.algorithm, config.search.simulations) == ("puct", 1000)
    assert (config.search.c_init, config.network.blocks) == (2.0, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[search]\nsimulation = 8", "key search.simulation: did you mean search.simulations?"),
        ("[worker]\nsimulations = 8", "did you mean search.simulations?"),
        ("simulations = 8", "did you mean search.simulations?"),
        ("[Serch]", r"unknown section \[Serch\]: did you mean \[search\]?"),
        ("search = 3", "search is a section"),
        ("[search.gumbel]\nm = 3", "unknown key search.gumbel"),
        ("[search]\nsimulations = 0", "simulations = 0 is not a whole .* valid value is 1$"),
        ("[search]\nsimulations = 8.2", "nearest valid value is 8$"),
        ('[search]\nsimulations = "64"', "nearest valid value is 64$"),
        ("[search]\nsimulations = true", "search.simulations = true .* the default is 32$"),
        ("[search]\nsimulations = [1]", "the default is 32$"),
        ("[search]\nsimulations = 2026-01-01", "the default is 32$"),
        (f"[search]\nsimulations = {10**400}", "nearest valid value is 100000$"),
        (f"[network]\nseed = {10**30}", "network.seed = 1000"),
        ("[search]\nq_scale = nan", "search.q_scale = nan .* the default is 0.3$"),
        ("[search]\nq_scale = 0", "above 0 and up to 100: the default is 0.3$"),
        ("[search]\nc_base = inf", "search.c_base = inf .* the default is 19652.0$"),
        ('[search]\nalgorithm = "PUTC"', 'nearest valid value is "puct"$'),
        ("[search]\nleaf_mate_plies = 7", "one of 0, 1, 3, 5: the nearest valid value is 5$"),
        ('[search]\nq_rescale = "no"', "nearest valid value is false$"),
        ("[search]\nalgorithm = puct", "not valid TOML.*line 2"),
        ('[evaluator]\nbackend = "chainer"\nprecision = "int8"', r"conflict in \[evaluator\]"),
    ],
)
def test_a_mistake_gets_one_line_with_the_fix(tmp_path, text, message):
    with pytest.raises(KifumillError, match=message) as refusal:
        load_text(tmp_path, text)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.simulations", "section.key=value"),
        ("search.simulations=", "the default is 32"),
        ("search.simulations=3\nworker.threads=2", "is not a whole number"),
        ("threads=2", "did you mean worker.threads"),
        ("a.b.c=2", "unknown key a.b.c"),
        ("learner.enabled=False", "nearest valid value is false"),
    ],
)
def test_a_bad_override_is_refused(override, message):
    with pytest.raises(KifumillError, match=message):
        load_config(None, [override])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(KifumillError, match=r"no config file .*gone\.toml"):
        load_config(tmp_path / "gone.toml")


@pytest.mark.parametrize("key", PATH_KEYS)
def test_paths_are_relative_to_where_they_were_written(tmp_path, key):
    section, name = key.split(".")
    from_file = load_text(tmp_path, f'{key} = "a/b"')
    from_flag = load_config(tmp_path / "my.toml", [f"{key}=2024"])
    assert getattr(getattr(from_file, section), name) == str(tmp_path / "a/b")
    assert getattr(getattr(from_flag, section), name) == str(Path.cwd() / "2024")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp932"])
def test_configs_load_as_people_save_them(tmp_path, encoding):
    text = '\r\n[selfplay]\r\n\u3000openings\u3000=\u3000"定跡\u3000一.sfen" # 平手\r\n'
    assert load_text(tmp_path, text, encoding).selfplay.openings.endswith("/定跡\u3000一.sfen")


HOSTILE_VALUES = {
    "digits": "9" * 5000,
    "hex": "0x" + "f" * 5000,
    "brackets": "[" * 2000 + "]" * 2000,
    "brackets on many lines": "[\n" * 2000,
    "tables": "{a=" * 200 + "1" + "}" * 200,
    "dots": "{" + "a." * 400 + "a=1}",
    "text": '"' + "x" * 100_000 + '"',
    "quotes": '"\\' * 100_000,
}


@pytest.mark.parametrize("value", HOSTILE_VALUES.values(), ids=HOSTILE_VALUES)
def test_a_huge_value_gets_a_short_refusal(tmp_path, value):
    with pytest.raises(KifumillError, match=r"^.{1,400}$"):
        load_text(tmp_path, f"search.simulations = {value}")
    with pytest.raises(KifumillError, match=r"^.{1,400}$"):
        load_config(None, [f"search.simulations={value}"])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a . " * 100_000 + "a = 1", "line 1: over the limit of 1,000 characters"),
        ("a = " + "[" * 17, "brackets over the limit of 16"),
        ("#\n" * 600_000, "limit of 1,048,576 bytes"),
    ],
    ids=["line", "nesting", "size"],
)
def test_the_limit_is_stated(tmp_path, text, limit):
    with pytest.raises(KifumillError, match=limit):
        load_text(tmp_path, text)


def test_comments_and_text_count_towards_no_limit(tmp_path):
    text = f"# {'[' * 2000}\nselfplay.openings = '{'[' * 1100}'"
    assert load_text(tmp_path, text).selfplay.openings.endswith("[" * 1100)


@pytest.mark.parametrize("key", PATH_KEYS)
def test_a_home_folder_that_does_not_exist_is_named(tmp_path, key):
    with pytest.raises(KifumillError, match=f"{key}: ~nouser/x starts at a home folder"):
        load_text(tmp_path, f'{key} = "~nouser/x"')


def test_openings_whose_path_is_not_utf_8_are_refused():
    with pytest.raises(KifumillError, match=r"caf\?.sfen.* not UTF-8"):
        load_config(None, ["selfplay.openings=/caf\udce9.sfen"])
