"""The one error that users see."""


class ConformError(Exception):
    """Bad input or an unusable machine. The message is one line with the cause and the remedy."""


class TaskError(ConformError):
    """Bad input that spoils one item of a run. The others still run."""
