import pytest

from tests.tui.display import Display


@pytest.fixture(autouse=True)
def unicode_terminal(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")


@pytest.fixture(autouse=True)
def closed_displays():
    yield
    while Display.open:
        Display.open.pop().close()
