"""What Koila raises and warns of."""

import traceback
import warnings
from types import CodeType


class Error(RuntimeError):
    """Bad input of any kind. No gradient has changed."""


class CaptureError(Error):
    """The module is of a kind that cannot be recorded."""


class BudgetError(Error):
    """The step does not fit. `required_bytes` is the least budget that works."""

    def __init__(self, message: str, required_bytes: int) -> None:
        super().__init__(message, required_bytes)
        self.required_bytes = required_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class CaptureWarning(UserWarning):
    """A step keeps changing in a way that needs a new plan."""


def warn(message: str) -> None:
    warnings.warn(message, CaptureWarning, stacklevel=2)


def place_text(place: tuple[CodeType, int] | None) -> str:
    """A line of the user's code, as a traceback shows it, on lines of its own."""
    if place is None:
        return ""
    frame = traceback.FrameSummary(place[0].co_filename, place[1], place[0].co_name)
    return "\n" + traceback.format_list([frame])[0].rstrip()
