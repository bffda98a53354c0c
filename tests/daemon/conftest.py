import pytest
from loguru import logger


@pytest.fixture
def log():
    """What Retinue logs, as an application that has enabled it would see it."""
    lines = []
    logger.enable("retinue")
    sink = logger.add(lines.append, format="{message}", level="WARNING")
    yield lines
    logger.remove(sink)
    logger.disable("retinue")
