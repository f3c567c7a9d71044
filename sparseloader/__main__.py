"""`python -m sparseloader`."""

from .cli import main

main()
