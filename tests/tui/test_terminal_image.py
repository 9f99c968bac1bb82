from xml.etree import ElementTree

from scripts.terminal_image import CELL_WIDTH, DARK, PADDING, to_svg


def test_an_image_puts_each_character_on_its_cell_in_its_colour():
    image = ElementTree.fromstring(to_svg("模 \x1b[31m<\n&\n"))
    drawn = {
        letter.text: ((int(letter.get("x")) - PADDING) / CELL_WIDTH, text.get("fill"))
        for text in image.iterfind("{*}text")
        for letter in text
    }
    plain, red = DARK.foreground_color.hex, "#f0717a"
    assert drawn == {"模": (0, plain), "<": (3, red), "&": (0, red)}
