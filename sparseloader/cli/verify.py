"""Not written yet."""


def verify() -> None:
    raise NotImplementedError
