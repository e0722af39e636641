"""The tljax command: parsing and printing only."""

from tljax.cli.program import main

__all__ = ["main"]
