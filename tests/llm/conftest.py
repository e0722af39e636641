import functools

import pytest

from tests.llm.architectures.seeded import write_stored
from tljax import llm


@pytest.fixture(scope="session")
def stored_model(tmp_path_factory):
    """Maps an architecture's name to its small seeded model and tokenizer."""
    return functools.cache(lambda name: llm.load(write_stored(tmp_path_factory.mktemp("stored"), name)))
