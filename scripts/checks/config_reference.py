"""Rewrites the tables in docs/config.md from the settings structs. A test keeps them in step."""

from pathlib import Path

from kifumill_core.config.schema import SECTIONS, SETTINGS, as_toml

PAGE = Path(__file__).resolve().parents[2] / "docs" / "config.md"
MARKER = "<!-- The rest is written by scripts/checks/config_reference.py. -->\n"


def reference() -> str:
    lines = []
    for section in SECTIONS:
        lines += [
            "",
            f"## [{section}]",
            "",
            "| key | default | values | meaning |",
            "|---" * 4 + "|",
        ]
        for key, setting in SETTINGS.items():
            if key.startswith(f"{section}."):
                name, default = key.partition(".")[2], as_toml(setting.default)
                values = setting.allowed.removeprefix("one of ").replace("a number from ", "")
                values = values.replace("a whole number from ", "")
                lines.append(f"| `{name}` | `{default}` | {values} | {setting.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + reference())
