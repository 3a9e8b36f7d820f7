"""The files that one `filename` of a snapshot has made, and the iteration that each is from."""

import contextlib
import glob
import re
import string
from pathlib import Path
from typing import Any

from minigrad.serializers import load_npz

# The fields that grow with the iteration, the finest first.
_TIME_FIELDS = (".iteration", ".t", ".epoch_detail", ".elapsed_time", ".epoch")
_INTEGER_FIELDS = (".iteration", ".t", ".epoch")
_FORMATTER = string.Formatter()


def time_field(filename: str) -> str | None:
    """The field of `filename` that tells best which of two files is the later."""
    fields = [field for _, field, _, _ in _FORMATTER.parse(filename) if field]
    return next((field for suffix in _TIME_FIELDS for field in fields if field.endswith(suffix)), None)


def has_fields(filename: str) -> bool:
    return any(field is not None for _, field, _, _ in _FORMATTER.parse(filename))


class SnapshotFiles:
    """The files in the trainer's folder that are named by `filename`, with a number for each field."""

    def __init__(self, filename: str, trainer: Any) -> None:
        self._time_field, text = time_field(filename), ""
        # The fields that hold numbers, with their formats. A NUL, which no path has, stands for each.
        self._fields: list[tuple[str, str]] = []
        for literal, field, spec, _ in _FORMATTER.parse(filename):
            text += literal
            if field is not None and isinstance(value := _value(field, trainer), str):
                text += format(value, spec or "")
            elif field is not None:
                text += "\0"
                self._fields.append((field, spec or ""))
        self._template = str(Path(trainer.out, text))

    @property
    def example(self) -> Path:
        """A path that one of the files might have."""
        return Path(self._template.replace("\0", "0"))

    def times(self) -> dict[Path, float]:
        """For each file, a number that grows with its iteration. Modification times are lost in a copy."""
        pattern = re.escape(self._template).replace("\0", r"( *-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)? *)")
        times = {}
        for file in map(Path, glob.glob(glob.escape(self._template).replace("\0", "*"), include_hidden=True)):
            if (match := re.fullmatch(pattern, str(file))) and file.is_file():
                with contextlib.suppress(ValueError, OverflowError):  # A user's file with a similar name.
                    times[file] = self._time(file, match.groups())
        return times

    def _time(self, file: Path, texts: tuple[str, ...]) -> float:
        """The time of a file, as in `times`. Raises ValueError if no run could have given it that name."""
        numbers = {}
        for (field, spec), text in zip(self._fields, texts):
            numbers[field] = number = float(text.replace(",", ""))
            is_negative = field.endswith(_TIME_FIELDS) and text.lstrip().startswith("-")
            if is_negative or (field.endswith(_INTEGER_FIELDS) and text != format(int(number), spec)):
                raise ValueError(text)
        if self._time_field in numbers:
            return numbers[self._time_field]
        if numbers:
            load_npz(file, reader := _IterationReader())
            return reader.iteration
        return 0


class _IterationReader:
    """Loads only the iteration from a Trainer's file."""

    iteration = 0

    def serialize(self, serializer: Any) -> None:
        self.iteration = serializer("updater/iteration", self.iteration)


def _value(field: str, trainer: Any) -> Any:
    try:
        return _FORMATTER.get_field(field if field[:1].isdigit() else f"0{field}", [trainer], {})[0]
    except (AttributeError, LookupError):  # Such as a loss that has not been reported yet.
        return None
