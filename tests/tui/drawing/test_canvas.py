from spilltop.tui.drawing.canvas import Canvas


def patch(old, new, width=11, colour=True):
    """On the third line."""
    canvas = Canvas(unicode=True, colour=colour)
    assert canvas.update([[], [], old], width) is None
    return canvas.update([[], [], new], width)


def test_a_patch_holds_only_the_cells_that_changed():
    old, new = [("sm 31% ....", "")], [("sm 38% ...", ""), (".", "bold red")]
    assert patch(old, new) == "\x1b[3;5H8\x1b[11G\x1b[0;1;31m.\x1b[m"
    assert "31m" not in patch(old, new, colour=False)


def test_characters_that_differ_only_in_their_high_byte_are_told_apart():
    assert patch([("a & b", "")], [("a … b", "")]) == "\x1b[3;3H…"  # U+0026 and U+2026


def test_a_shorter_row_blanks_what_it_leaves():
    assert patch([("abcd", "")], [("ab", "")]) == "\x1b[3;3H  "


def test_a_line_with_wide_characters_is_sent_whole():
    assert patch([("模a", "")], [("模b", "")], width=3) == "\x1b[3;1H模b"


def test_an_escape_in_a_line_of_plain_ascii_is_not_sent():
    assert patch([], [("\x1b[2J", "")]) == "\x1b[3;1H?[2J"
