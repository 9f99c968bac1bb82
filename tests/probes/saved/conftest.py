import pytest

from spilltop.probes.saved.files import read_saved


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "saved.log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_saved(path))

    return read
