import shutil

import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Paths of small models that real servers run: `models.tiny`, `models.dense` and so on."""
    from tests.support.models import Models  # numpy is slow to import, and most tests need none

    folder = tmp_path_factory.mktemp("models")
    yield Models(folder)
    shutil.rmtree(folder)
