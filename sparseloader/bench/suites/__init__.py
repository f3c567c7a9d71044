"""One module a suite. Each has ``run(settings) -> Iterator[Comparison]``.

A suite checks every contender's output before it times any.
"""
