"""The error for a single node that the accelerator cannot run."""


class ConstraintError(Exception):
    """One node violates the 8-bit rule (see `qdq.reader`) or the profile.

    The message does not name the node; the code that catches the error adds its type and name.
    """
