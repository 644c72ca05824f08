"""A summary in words and rows, which the terminal and the page share."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from kifumill.data.inspect.damage import Damage
from kifumill.data.inspect.summary import Results, Summary
from kifumill_core.formats.packing.folders import describe_kinds
from kifumill_core.formats.scale_fit import LARGEST_SCORE, LEAST_POSITIONS

Row = tuple[str, ...]
SPREAD_HEADINGS = ("min", "5%", "25%", "median", "75%", "95%", "max", "mean")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: float, whole: float) -> str:
    """Never 0 for a part that is something, or 100 for one that is not all."""
    text = f"{part / (whole or 1):.1%}"
    if 0 < part < whole:
        return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text)
    return text


def files_text(summary: Summary) -> str:
    """Such as "2 PSV files, 1 CSA file, 4,096 bytes on disk"."""
    kinds = ", ".join(counted(count, f"{name} file") for name, count in summary.formats.items())
    return f"{kinds or 'No file that can be read'}, {counted(summary.bytes, 'byte')} on disk"


def count_rows(summary: Summary) -> list[Row]:
    """A name and a number. An estimate begins with "about"."""
    sample = summary.sample
    about = "about " if sample else ""
    rows: list[Row] = [
        ("Records", f"{'' if sample and sample.all_records_counted else about}{summary.records:,}"),
        ("Positions", f"{about}{summary.positions:,}"),
    ]
    if summary.games:
        rows.append(("Games", f"{about}{summary.games:,}"))
    if sample and not summary.damaged:
        rows.append(("Damaged", "none in the sample"))
    else:
        rows.append(("Damaged", f"{about}{summary.damaged:,}"))
    if summary.unread_bytes:
        rows.append(("Bytes not read", f"{summary.unread_bytes:,}"))
    if summary.minor_faults:
        rows.append(("Minor faults", f"{about}{summary.minor_faults:,}"))
    return rows


def sample_text(summary: Summary) -> str:
    """Empty if everything was examined."""
    if not (sample := summary.sample):
        return ""
    return (
        f"This is a sample: {counted(sample.records, 'record')}, or 1 in "
        f"{1 / sample.share:,.0f}, spread over the whole input. Counts and shares are estimates "
        "from it, and the extremes are its own. It sees a repeat only where it took both records, "
        "so the true share of repeats may be far higher than its own. It misses damage in the "
        "records that it did not take. --all examines every record."
    )


def result_rows(summary: Summary) -> list[Row]:
    """A name, then the count and share of positions, and of games if there are any."""
    unknown = summary.results.unknown
    columns = [summary.results, summary.game_results][: 1 + bool(summary.games)]
    names = {"black": "Black won", "white": "White won", "draw": "Draw", "unknown": "No result"}
    return [
        (name, *(cell for results in columns for cell in _result_cells(results, key)))
        for key, name in names.items()
        if (unknown if key == "unknown" else unknown < summary.positions)
    ]


def _result_cells(results: Results, key: str) -> Row:
    count = getattr(results, key)
    return f"{count:,}", percent(count, sum(msgspec.structs.astuple(results)))


def share_rows(summary: Summary) -> list[Row]:
    """A name, a count and its share of the positions. The rarer kinds are there if they occur."""

    def row(name: str, count: int, about: str = "") -> Row:
        return name, f"{about}{count:,}", percent(count, summary.positions)

    repeats: Row
    if sample := summary.sample:
        repeats = "Repeated", "unknown", f"at least {percent(sample.repeated, sample.positions)}"
    else:
        about = "" if summary.repeated_is_exact else "about "
        repeats = row("Repeated", summary.repeated or 0, about)
    rarer = {
        "With pieces missing": summary.handicap,
        "With a mate score": summary.mate_scores,
        "Without a score": summary.without_score,
        "Without a policy": summary.without_policy,
    }
    return [
        row("In check", summary.in_check),
        row("With an entered king", summary.entered_king),
        repeats,
        *(row(name, count) for name, count in rarer.items() if count),
    ]


def spread_rows(summary: Summary) -> list[Row]:
    """A name, and a cell for each of `SPREAD_HEADINGS`."""
    spreads = {
        "Score, without mates": summary.scores,
        "Move number": summary.move_numbers,
        "Policy size": summary.policy_sizes,
        "Moves in a game": summary.game_lengths,
    }
    return [
        (name, *(f"{mark:,}" for mark in msgspec.structs.astuple(each)[:-1]), f"{each.mean:,.1f}")
        for name, each in spreads.items()
        if each
    ]


def scale_text(summary: Summary) -> str:
    """Empty if there are no scores."""
    if not (summary.scores or summary.mate_scores):
        return ""
    scale = summary.score_scale
    basis = f"a result and a score within {LARGEST_SCORE:,} of 0"
    if scale.fitted:
        fit = f"A score scale of {scale.fitted:,.0f} fits the results best, "
        fit += f"by {scale.positions:,} positions with {basis}."
    elif scale.positions < LEAST_POSITIONS:
        fit = f"To fit a score scale takes {LEAST_POSITIONS:,} positions with {basis}, "
        fit += f"and there are {scale.positions:,}."
    else:
        fit = "No score scale fits the results."
    if scale.read_at:
        fit += f" kifumill reads these scores at {' or '.join(f'{n:g}' for n in scale.read_at)}."
    if scale.agreement is not None:
        fit += f" The score favours the winner in {scale.agreement:.1%} of decided positions."
    return fit


def damage_lines(summary: Summary) -> Iterator[str]:
    for each in summary.damage:
        yield f"{each.file}, {_places(each)}: {each.cause}"
    if summary.unlisted_faults:
        yield f"and {counted(summary.unlisted_faults, 'more fault')}"


def _places(damage: Damage) -> str:
    """Such as "40 records (1, 2, 3, 5, 8 ... 56)"."""
    if damage.count == 1:
        return damage.last_place
    unit, _, last = damage.last_place.rpartition(" ")
    numbers = ", ".join(place.rpartition(" ")[2] for place in damage.places)
    rest = f" ... {last}" if damage.count > len(damage.places) else ""
    return f"{counted(damage.count, unit)} ({numbers}{rest})"


def note_lines(summary: Summary) -> Iterator[str]:
    yield from summary.notes
    if summary.handicap:
        yield "Positions with pieces missing, as in handicap games, abort dlshogi's loader."
    if others := Counter(summary.passed_over):
        yield f"Passed over {counted(others.total(), 'other file')}: {describe_kinds(others)}."
