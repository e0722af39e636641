import pytest

from tests.llm.lora.runs import write_inputs
from tljax import llm


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """The paths of a model with a head of its own, and of data."""
    return write_inputs(tmp_path_factory.mktemp("inputs"), tied=False)


@pytest.fixture(scope="session")
def model(inputs):
    return llm.load(inputs[0])[0]
