import ast
import inspect
import re
from pathlib import Path

from textual.app import App
from textual.screen import Screen

from spilltop.tui import driver


def private_names_of_textual(path):
    """Private imports from it, and private attributes of another object or of its classes."""
    sources = "".join(inspect.getsource(each) for each in {*App.mro(), *Screen.mro()} - {object})
    inherited = set(re.findall(r"(?:self\.|def |\n    )(_[a-z]\w*)", sources))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
            yield from (name for name in names if re.match(r"\.?textual\b.*\._", name))
        elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            if ast.unparse(node.value) != "self":
                yield node.attr
        elif isinstance(node, ast.ClassDef) and re.search(
            "App|Screen|Widget", " ".join(map(ast.unparse, node.bases))
        ):
            yield from inherited.intersection(re.findall(r"\b_\w+", ast.unparse(node)))


def test_only_the_driver_uses_private_names_of_textual():
    paths = Path(driver.__file__).parent.rglob("*.py")
    used = {path.name: names for path in paths if (names := set(private_names_of_textual(path)))}
    assert used.keys() == {"driver.py"}
    assert used["driver.py"] >= {"_driver", "textual._xterm_parser.XTermParser"}
