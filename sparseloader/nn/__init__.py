"""Layers that take a store as it is."""

from .linear import SparseLinear

__all__ = ["SparseLinear"]
