"""From a TOML file and `--set` overrides to a checked `Config`."""

import difflib
import math
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec

from kifumill_core.config import Config
from kifumill_core.config.schema import SECTIONS, SETTINGS, Setting, as_toml
from kifumill_core.system.errors import KifumillError, brief
from kifumill_core.system.text import as_text, expand_home, read_text

PATH_KEYS = (
    "selfplay.openings",
    "network.first_model",
    "learner.start_from",
    "learner.test_file",
    "delivery.keys",
)
"""Settings that name a file. They come out absolute, so every process finds the same one."""
MOST_BYTES = 1 << 20
LONGEST_LINE = 1000
"""In characters, leaving out comments and what is in quotes."""
DEEPEST_NESTING = 16
_LONGEST_PATH = 4096

# tomllib does all the parsing. This only finds what lies outside quotes beforehand: tomllib and
# tomlkit both refuse a full-width space there, and tomllib has no limit on nesting or on a key.
_TEXT_OR_COMMENT = re.compile(r"""("(?>(?:\\.|[^"\\\n])*)"?|'[^'\n]*+'?|#.*)""")
_WIDE_SPACE = re.compile(rf"{_TEXT_OR_COMMENT.pattern}|[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")


def load_config(path: Path | None = None, overrides: Sequence[str] | None = None) -> Config:
    """The config at `path`, or the defaults, with `section.key=value` overrides on top."""
    return config_from((read_config_file(path) if path else {}) | read_overrides(overrides))


def read_overrides(overrides: Sequence[str] | None) -> dict[str, Any]:
    """The checked values of `--set` options, by `section.key`."""
    return dict(map(_read_override, overrides or ()))


def config_from(values: Mapping[str, Any]) -> Config:
    """The config with these checked values by `section.key`, and defaults for the rest."""
    try:
        return msgspec.convert(by_section(values), Config)
    except msgspec.ValidationError as error:  # settings that contradict each other
        reason, _, section = str(error).partition(" - at `$.")
        place = f" in [{section.rstrip('`')}]" if section else ""
        raise KifumillError(f"settings conflict{place}: {reason}") from None


def by_section(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Values by `section.key`, as the tables of a config file."""
    tables: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, name = key.split(".")
        tables.setdefault(section, {})[name] = value
    return tables


def default_config_path() -> Path:
    """configs/cpu.toml, for a new run that is given no config. A wheel has it beside this file."""
    here = Path(__file__).resolve()
    checkout = here.parents[2] / "configs" / "cpu.toml"
    packaged = here.with_name("cpu.toml")
    return packaged if packaged.is_file() else checkout


def read_config_file(path: Path) -> dict[str, Any]:
    """The checked values that a file states, by `section.key`."""
    if not path.exists():
        raise KifumillError(f"there is no config file {path}: give a TOML file, or none")
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise KifumillError(
            f"{path} is over a config's limit of {MOST_BYTES:,} bytes: check its name"
        )
    # Full-width and no-break spaces outside quotes, which TOML refuses, become ordinary ones.
    tables = _parse(_WIDE_SPACE.sub(lambda found: found[1] or " ", read_text(path)), str(path))
    values = {}
    for section, table in tables.items():
        if section in SECTIONS and isinstance(table, dict):
            values.update({f"{section}.{name}": value for name, value in table.items()})
        elif section in SECTIONS:
            raise KifumillError(f"{path}: {section} is a section: put its keys under [{section}]")
        elif isinstance(table, dict):
            nearest = _nearest(section, SECTIONS)
            raise KifumillError(
                f"{path}: unknown section [{brief(section)}]: did you mean [{nearest}]?"
            )
        else:
            values[section] = table
    return {key: check_setting(key, value, str(path), path.parent) for key, value in values.items()}


def _parse(text: str, origin: str) -> dict[str, Any]:
    """The limits keep the parser from recursing, and from taking minutes over one key or number."""
    bare = _TEXT_OR_COMMENT.sub("_", text)
    for number, line in enumerate(bare.split("\n"), 1):
        if len(" ".join(line.split())) > LONGEST_LINE:
            raise KifumillError(
                f"{origin}, line {number}: over the limit of {LONGEST_LINE:,} characters outside "
                "quotes: write key = value, with a number of at most 18 digits"
            )
    depths = accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", bare))
    if max(depths, default=0) > DEEPEST_NESTING:
        raise KifumillError(
            f"{origin} nests brackets over the limit of {DEEPEST_NESTING}: write key = value"
        )
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise KifumillError(
            f"{origin} is not valid TOML: {brief(str(error), 200)}. "
            "Write key = value, with text in quotes"
        ) from None


def _read_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise KifumillError(f"--set {brief(override)}: write it as --set section.key=value")
    try:
        (value,) = _parse(f"value = {text}", "--set").values()
    except ValueError:
        value = text  # the shell has already eaten the quotes
    if key in SETTINGS and isinstance(SETTINGS[key].default, str) and not isinstance(value, str):
        value = text
    return key, check_setting(key, value, "--set", Path.cwd())


def check_setting(key: str, value: Any, origin: str, folder: Path) -> Any:
    """The value, if the setting takes it. A relative path starts at `folder`."""
    if key not in SETTINGS:
        raise KifumillError(
            f"{origin}: unknown key {brief(key)}: did you mean {_nearest_key(key)}?"
        )
    setting = SETTINGS[key]
    if not _fits(setting, value):
        suggestion = _nearest_value(setting, value)
        hint = "the default is" if suggestion is None else "the nearest valid value is"
        shown = as_toml(setting.default if suggestion is None else suggestion)
        raise KifumillError(
            f"{origin}: {key} = {_shown(value)} is not {setting.allowed}: {hint} {shown}"
        )
    if (key in PATH_KEYS and value) or (key == "network.module" and ".py:" in value):
        value = str((folder / expand_home(value, f"{origin}: {key}")).absolute())
    if key.startswith("selfplay.") and isinstance(value, str) and value != as_text(value):
        raise KifumillError(  # games and workers are told these settings, in UTF-8
            f"{origin}: {key} = {_shown(as_text(value))} has bytes that are not UTF-8: rename it"
        )
    return value


def _shown(value: Any) -> str:
    """A refused value, for its message. It may be any TOML, such as a very deep table."""
    try:
        text = as_toml(value)
    except (ValueError, RecursionError):
        return "..."
    return "..." if isinstance(value, dict) or "\n" in text else brief(text)


def _fits(setting: Setting, value: Any) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return False
    if isinstance(value, int) and abs(value) >= 2**63:  # TOML's own limit
        return False
    if isinstance(value, str) and ("\0" in value or len(value) > _LONGEST_PATH):
        return False
    try:
        msgspec.convert(value, setting.annotation)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def _nearest_value(setting: Setting, value: Any) -> Any:
    """The valid value that the writer most likely meant, or None if there is no telling."""
    if isinstance(value, dict | list):
        return None
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    if isinstance(setting.default, bool):
        words = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}
        return next((truth for truth in words if text in words[truth]), None)
    if isinstance(setting.default, str):
        return _nearest(text, setting.choices) if setting.choices else None
    try:
        return _nearest_number(setting, float(text))
    except ValueError:
        return None


def _nearest_number(setting: Setting, number: float) -> float | None:
    limits = setting.limits
    if not setting.choices:
        number = min(max(number, limits.get("ge", -math.inf)), limits.get("le", math.inf))
    if not math.isfinite(number):
        return None
    if setting.choices:
        number = min(setting.choices, key=lambda choice: abs(choice - number))
    return next((near for near in (number, round(number)) if _fits(setting, near)), None)


def _nearest_key(key: str) -> str:
    """The right name in the wrong section is nearer than another name in the right one."""
    name = key.rpartition(".")[2].lower()
    namesakes = [known for known in SETTINGS if known.endswith(f".{name}")]
    return _nearest(key, namesakes or SETTINGS)


def _nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0)[0]
