"""Not written yet."""


def doctor() -> None:
    raise NotImplementedError
