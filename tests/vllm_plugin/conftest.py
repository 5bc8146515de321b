import logging

import pytest


@pytest.fixture
def log(caplog):
    """vLLM's loggers do not propagate to the root, where pytest listens."""
    (logger := logging.getLogger("vllm.infiniops")).addHandler(caplog.handler)
    yield lambda: {each.getMessage() for each in caplog.records if each.name == logger.name}
    logger.removeHandler(caplog.handler)
