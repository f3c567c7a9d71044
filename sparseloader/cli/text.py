"""Printing names that come from files."""

from __future__ import annotations


def printable(text: str) -> str:
    """`text` with every control character but the newline written as its escape."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)
