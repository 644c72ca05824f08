"""The plan that the parts of one job agree on, so that they make one whole set of one kind.

    DIR/.relabel/.plan/plan.json      the number of parts, the models, the files and the options
    DIR/.relabel/.plan/I.done         part I has done its share

The first part makes the folder by a rename, which fails for all but one of any that try at once,
also on a file system whose locks do not reach other nodes. The last part to end removes it.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kifumill.data.relabel.outputs import Output, read_mark, read_progress
from kifumill.data.relabel.planning import share_of
from kifumill.data.relabel.provenance import finished_mark
from kifumill.data.relabel.recipe import Recipe
from kifumill.data.stamps import Stamp, checksum, shown
from kifumill_core.formats.teacher.scale_marks import STATE_FOLDER, mark_path
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import sync_folder
from kifumill_core.system.versioned_json import read_stored, write_stored

PLAN_FORMAT = 1
_SAMPLE_BYTES = 4096


class OtherPlanError(KifumillError):
    """The folder's parts are at work on another plan than this command's."""


class ModelChoice(msgspec.Struct, frozen=True):
    """The file that one `--model` stood for. Both are full paths."""

    given: bytes
    file: bytes


class PlannedFile(msgspec.Struct, frozen=True):
    """An output and its input. It has no path, as each node may have a copy of the input."""

    name: bytes
    stamp: Stamp
    samples: tuple[int, ...]
    """Checksums of the input's start, middle and end."""
    recipe: str
    """A digest."""


class Plan(msgspec.Struct):
    """What all the parts of a job must have in common."""

    format: int
    parts: int
    models: tuple[str, ...]
    """As in a `Recipe`."""
    files: list[PlannedFile]
    choices: list[ModelChoice]
    is_resumed: bool
    """Whether some of the work was there already, so that some parts may never be run again."""


def read_plan(out: Path) -> Plan | None:
    """The plan of the parts that are at work in a folder, if any are."""
    folder = _plan_folder(out)
    remedy = f"stop the parts, delete {shown(folder)}, and start them all again"
    return read_stored(folder / "plan.json", Plan, PLAN_FORMAT, remedy)


def _plan_folder(out: Path) -> Path:
    return out / STATE_FOLDER / ".plan"


class Agreement:
    """One command's dealings with the folder's plan. A command without `--part` makes none."""

    def __init__(
        self,
        out: Path,
        part: tuple[int, int],
        outputs: Sequence[Output],
        choices: Sequence[ModelChoice],
    ) -> None:
        self._out, self._folder, self._outputs = out, _plan_folder(out), outputs
        self._part, self._parts = part
        files = [_planned(output, sampled=self._parts > 1) for output in outputs]
        is_resumed = any(output.work.exists() or _has_mark_of(output) for output in outputs)
        models = outputs[0].recipe.models if outputs else ()
        self._plan = Plan(PLAN_FORMAT, self._parts, models, files, list(choices), is_resumed)

    def check(self) -> None:
        """Refuse a command that does not fit the parts which are at work. It changes nothing."""
        if standing := read_plan(self._out):
            if (difference := self._difference(standing)) and not self._may_replace(standing):
                raise self._refusal(standing, difference)
        elif self._parts > 1 and _holds_unplanned_job(self._outputs):
            raise KifumillError(
                f"{shown(self._out)} holds an unfinished job with another model or other options: "
                "give this part the same, or give another --out"
            )

    def join(self) -> None:
        """Make this command's plan the folder's, or find that the folder's is the same."""
        if self._parts == 1:
            return
        standing = read_plan(self._out)
        if standing and self._difference(standing) and self._may_replace(standing):
            self._remove()
        standing = read_plan(self._out) or self._offer()
        if difference := self._difference(standing):
            raise self._refusal(standing, difference)
        self._receipt(self._part).unlink(missing_ok=True)

    def leave(self) -> list[int]:
        """Note that this command's share is done. Gives the parts that still have work to do."""
        standing = read_plan(self._out)
        if self._parts == 1:
            if standing and _names(standing) <= _names(self._plan):
                self._remove()
            return []
        if standing and (difference := self._difference(standing)):
            raise self._refusal(standing, difference)
        with suppress(FileNotFoundError):
            self._receipt(self._part).touch()
        have_ended = all(self._receipt(part).exists() for part in range(self._parts))
        left = self.parts_with_work()
        if have_ended:
            if lacking := next((each for each in self._outputs if not finished_mark(each)), None):
                raise KifumillError(
                    f"all {self._parts} parts have ended, but {shown(lacking.path)} is not made: "
                    f"run --part {min(left, default=self._part)}/{self._parts} again"
                )
            self._remove()
        return left

    def parts_with_work(self) -> list[int]:
        """Those that have a piece which is not done."""
        # An output's mark is written before its pieces go, so the pieces are looked at first.
        return [
            part
            for part in range(self._parts)
            if any(
                not all(piece.progress().done for piece in share) and not finished_mark(output)
                for output, share in share_of(self._outputs, part, self._parts)
            )
        ]

    def _difference(self, standing: Plan) -> str:
        """What the folder's parts have and this command has not, or nothing."""
        theirs = {file.name: file for file in standing.files}
        pairs = [(theirs[file.name], file) for file in self._plan.files if file.name in theirs]
        if self._parts > 1:
            if standing.parts != self._parts:
                return f"--part I/{standing.parts}"
            if added := _names(self._plan) - _names(standing):
                return f"a list of files that lacks {shown(min(added))}"
            if missing := _names(standing) - _names(self._plan):
                return f"a list of files that also has {shown(min(missing))}"
            for old, new in pairs:
                if (old.stamp, old.samples) != (new.stamp, new.samples):
                    return f"another input for {shown(old.name)}"
        if pairs and standing.models != self._plan.models:
            files = " and ".join(shown(choice.file) for choice in standing.choices)
            return f"another model, which was {files}" if files else "another model"
        return "other options" * any(old.recipe != new.recipe for old, new in pairs)

    def _may_replace(self, standing: Plan) -> bool:
        """A resumed plan may wait for parts that never come, so it ends when its set is whole.

        It still holds for a command that would only add to that set, since the parts which have
        already ended would never do their share of the new files.
        """
        recipes = {(file.name, file.recipe) for file in standing.files}
        adds = self._parts == standing.parts and any(
            (file.name, file.recipe) in recipes for file in self._plan.files
        )
        return standing.is_resumed and not adds and all(map(self._is_made, standing.files))

    def _is_made(self, file: PlannedFile) -> bool:
        mark = read_mark(mark_path(self._out, os.fsdecode(file.name)))
        return mark is not None and _digest(mark.recipe) == file.recipe

    def _refusal(self, standing: Plan, difference: str) -> OtherPlanError:
        return OtherPlanError(
            f"the {standing.parts} parts that relabel into {shown(self._out)} began with "
            f"{difference}: give this command the same, or stop them, delete "
            f"{shown(self._folder)} and start them all again"
        )

    def _offer(self) -> Plan:
        """Gives the plan that won."""
        draft = self._aside()
        draft.mkdir(parents=True)
        try:
            write_stored(draft / "plan.json", self._plan)
            draft.rename(self._folder)  # which fails if that holds anything
        except OSError:
            if (standing := read_plan(self._out)) is None:
                raise
            return standing
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync_folder(self._folder.parent)
        return self._plan

    def _remove(self) -> None:
        with suppress(FileNotFoundError):  # another part has just done it
            shutil.rmtree(self._folder.rename(self._aside()), ignore_errors=True)

    def _aside(self) -> Path:
        return self._folder.with_name(f".plan-{secrets.token_hex(8)}")

    def _receipt(self, part: int) -> Path:
        return self._folder / f"{part}.done"


def _planned(output: Output, sampled: bool) -> PlannedFile:
    stamp = output.origin.stamp
    starts = (0, stamp.size // 2, max(0, stamp.size - _SAMPLE_BYTES)) if sampled else ()
    samples = tuple(checksum(output.source, start, _SAMPLE_BYTES) for start in starts)
    return PlannedFile(output.name, stamp, samples, _digest(output.recipe))


def _digest(recipe: Recipe) -> str:
    return hashlib.sha256(msgspec.json.encode(recipe)).hexdigest()[:16]


def _names(plan: Plan) -> set[bytes]:
    return {file.name for file in plan.files}


def _has_mark_of(output: Output) -> bool:
    mark = read_mark(output.mark_path)
    return mark is not None and mark.recipe == output.recipe


def _holds_unplanned_job(outputs: Sequence[Output]) -> bool:
    """Whether parts from before there were plans have left a set half made by another recipe."""
    folders = [folder for output in outputs for folder in output.other_work()]
    saved = [read_progress(path) for folder in folders for path in folder.glob("*.json")]
    made = [output for output in outputs if os.path.lexists(output.path)]
    marks = [read_mark(output.mark_path) for output in made if not _has_mark_of(output)]
    unfinished = [*saved, *marks] if len(made) < len(outputs) else saved
    return any(each is not None and each.origin is None for each in unfinished)
