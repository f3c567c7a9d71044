"""Not written yet."""


def gram() -> None:
    raise NotImplementedError


def matmul() -> None:
    raise NotImplementedError


def matmul_transposed() -> None:
    raise NotImplementedError
