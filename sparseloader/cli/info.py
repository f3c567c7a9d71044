"""Not written yet."""


def info() -> None:
    raise NotImplementedError
