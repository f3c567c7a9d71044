"""Reading and writing: from any source to canonical row blocks, and on to a store or a folder."""

from .converting import convert
from .loading import load

__all__ = ["convert", "load"]
