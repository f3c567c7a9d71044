"""`sparseloader bench`."""


def bench() -> None:
    """Time the loader."""
