"""Which rows come when, and the loader that hands them out."""
