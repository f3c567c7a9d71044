"""One module a format. Each has `read(path, request)`, a `Source`, and `parts(path)`, its matrices."""
