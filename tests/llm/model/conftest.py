import pytest

from tests.llm.tiny_models import write_tiny_model
from tljax import llm


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return llm.load(write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", type="Q8_0", tied=False))


@pytest.fixture(scope="session")
def model(tiny):
    return tiny[0]
