"""Not written yet."""


def unpack() -> None:
    raise NotImplementedError
