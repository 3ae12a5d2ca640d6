"""Errors that the command line reports as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_QUOTED_LENGTH = 400


class InputError(ValueError):
    """A file, an option or a combination of them is invalid."""


class LimitError(InputError):
    """An input exceeds a documented size limit."""


class PassError(InputError):
    """A pass failed, or produced an invalid graph."""


class ConstraintViolationsError(InputError):
    """A model violates the constraints of its target.

    Args:
        target: The name of the target profile.
        lines: One description per violation.
    """

    def __init__(self, target: str, lines: list[str]):
        """List all violations in the message."""
        super().__init__("\n  ".join([f"The model does not fit {target}:", *lines]))
        self.lines = lines


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'CHOICE'?" for the choice closest to `name`, or "" if none is close."""
    matches = get_close_matches(name, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def make_unknown_name_error(noun: str, name: str, choices: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `choices`. `noun` is, for example, "pass"."""
    valid_names = sorted(choices)
    listing = f"Choose from: {', '.join(valid_names)}." if valid_names else "There are none."
    return InputError(f"Unknown {noun} '{name}'.{suggest_choice(name, valid_names)} {listing}")


def get_first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, truncated, or else its type name."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_QUOTED_LENGTH] if lines else type(error).__name__
