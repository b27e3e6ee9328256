"""Shows untrusted text, and counts, on a terminal."""

from outrider.errors import printable

__all__ = ["counted", "one_line", "printable"]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def one_line(name: str) -> str:
    """For a row of a table, which a name must not be able to end or shift."""
    return printable(name).replace("\n", "\\n").replace("\t", "\\t")
