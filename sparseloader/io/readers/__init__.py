"""One module a format. A reader gives a `Source`, and lists the `Part`s that it could give."""
