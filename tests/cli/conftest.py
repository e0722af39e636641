import pytest

from tljax.cli import process


@pytest.fixture(autouse=True)
def _leave_the_compile_cache_off(monkeypatch):
    """A command run in this process would otherwise turn it on for every later test."""
    monkeypatch.setattr(process, "keep_compiled_programs", lambda: None)
