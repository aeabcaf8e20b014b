"""The one error that users see."""


class ConformError(Exception):
    """Bad input or an unusable machine. The message is one line with the cause and the remedy."""
