"""What all drawings share: the classes' colours, text and the key."""

from __future__ import annotations

import colorsys
import functools
from collections.abc import Sequence

import PIL.Image
import PIL.ImageColor
import PIL.ImageDraw
import PIL.ImageFont

from unilog.util.text import printable

Colour = tuple[int, int, int]
INK = (40, 44, 52)
PAPER = (255, 255, 255)
LINE = 20
"""The height of a line of text."""
MARGIN = 10

_FIRST_COLOURS = "2f6fde f28118 1fa35c dc3545 8e5bd6 12b5cb e85fb5 b5b520 96603c 64748b".split()  # noqa: SIM905
_GOLDEN = 0.618033988749895
_KEY_LINES = 20


def colour_of(number: int) -> Colour:
    """A class's colour. It depends on the class's number alone, so it is the same in every picture."""
    if 0 <= number < len(_FIRST_COLOURS):
        red, green, blue = PIL.ImageColor.getrgb(f"#{_FIRST_COLOURS[number]}")[:3]
        return red, green, blue
    shares = colorsys.hsv_to_rgb(number * _GOLDEN % 1, (0.9, 0.5, 0.7)[number % 3], (0.95, 0.7)[number % 2])
    return round(255 * shares[0]), round(255 * shares[1]), round(255 * shares[2])


@functools.cache
def font(size: int = 13) -> PIL.ImageFont.FreeTypeFont | PIL.ImageFont.ImageFont:
    """Pillow's own has only the plainest letters, so one of the system's comes first."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return PIL.ImageFont.truetype(name, size)
        except OSError:
            continue
    return PIL.ImageFont.load_default(size)


def label(text: str, length: int = 28) -> str:
    """A user's text as one short line."""
    line = printable(text[: length + 1])
    return line if len(line) <= length else line[: length - 3] + "..."


def width_of(texts: Sequence[str]) -> int:
    return max((round(font().getlength(text)) for text in texts), default=0)


def sheet(width: int, height: int) -> tuple[PIL.Image.Image, PIL.ImageDraw.ImageDraw]:
    picture = PIL.Image.new("RGB", (width, height), PAPER)
    return picture, PIL.ImageDraw.Draw(picture)


def write(
    pen: PIL.ImageDraw.ImageDraw, x: float, y: float, text: str, anchor: str = "lm", colour: Colour = INK
) -> None:
    pen.text((x, y), text, colour, font(), anchor)


def write_upwards(picture: PIL.Image.Image, x: int, top: int, text: str) -> None:
    """Text that is centred on `x`, and ends at `top`."""
    strip, pen = sheet(width_of([text]) + 1, LINE - 4)
    write(pen, 0, strip.height / 2, text)
    picture.paste(strip.rotate(90, expand=True), (x - strip.height // 2, top))


def with_key(picture: PIL.Image.Image, entries: Sequence[tuple[int, str]], top: int) -> PIL.Image.Image:
    """The picture with the classes' colours and names to its right, from `top` down."""
    if not entries:
        return picture
    texts = [text for _, text in entries[:_KEY_LINES]]
    if len(entries) > _KEY_LINES:
        texts.append(f"and {len(entries) - _KEY_LINES:,} more")
    whole, pen = sheet(
        picture.width + LINE + width_of(texts) + MARGIN, max(picture.height, top + LINE * len(texts) + MARGIN)
    )
    whole.paste(picture)
    for row, text in enumerate(texts):
        middle = top + LINE * row + LINE // 2
        if row < _KEY_LINES:
            pen.rectangle((picture.width, middle - 6, picture.width + 12, middle + 6), colour_of(entries[row][0]))
        write(pen, picture.width + LINE, middle, text)
    return whole
