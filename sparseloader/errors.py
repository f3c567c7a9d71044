"""The package's own exceptions."""


class FormatError(ValueError):
    """A file, folder or matrix is damaged, or isn't what it was taken for."""


class NotPlainError(ValueError, AttributeError):
    """A store has no plain CSR arrays to show. As an `AttributeError` it lets `hasattr` work."""
