"""Errors as text. Imports nothing, so that the command line starts fast."""


def one_line(error: BaseException, limit: int = 240) -> str:
    """The error's type and the start of its message."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return text if len(text) <= limit else text[: limit - 3] + "..."
