"""Not written yet."""


def rank() -> None:
    raise NotImplementedError
