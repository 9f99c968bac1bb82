from xml.etree import ElementTree

from scripts.terminal_image import CELL_WIDTH, DARK, PADDING, to_svg
from spilltop.tui.drawing.canvas import Line, patch


def test_a_patch_holds_only_the_cells_that_changed():
    old, new = Line("sm 31% ....", [""] * 11), Line("sm 38% ....", [""] * 10 + ["bold red"])
    assert patch(2, old, new, colour=True) == "\x1b[3;5H8\x1b[11G\x1b[0;1;31m.\x1b[m"
    assert "31m" not in patch(2, old, new, colour=False)


def test_a_line_with_wide_characters_is_sent_whole():
    old, new = Line("模a", ["", ""]), Line("模b", ["", ""])
    assert patch(0, old, new, colour=True) == "\x1b[1;1H模b"


def test_an_image_puts_each_character_on_its_cell_in_its_colour():
    image = ElementTree.fromstring(to_svg("模 \x1b[31m<\n&\n"))
    drawn = {
        letter.text: ((int(letter.get("x")) - PADDING) / CELL_WIDTH, text.get("fill"))
        for text in image.iterfind("{*}text")
        for letter in text
    }
    plain, red = DARK.foreground_color.hex, "#f0717a"
    assert drawn == {"模": (0, plain), "<": (3, red), "&": (0, red)}
