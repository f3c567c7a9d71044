"""Not written yet."""


def convert() -> None:
    raise NotImplementedError
