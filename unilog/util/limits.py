"""Sizes past which input is refused. Each lies well above real use."""

NAME_LENGTH = 1_000
NESTING = 32
SERIES = 20_000
HPARAMS = 20_000
TEXT_LENGTH = 1_000_000
ALERT_LENGTH = 4_000
TABLE_CELLS = 1_000_000
TABLE_MEDIA = 1_000
CLASSES = 1_000
OVERLAYS = 12
BOXES = 10_000
LIST_ITEMS = 1_000
REMEMBERED = 100_000  # numbers and characters in one call of remember
VALUE_BYTES = 256 * 2**20


def check(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ValueError(f"it has {size:,} {unit}, and the limit is {limit:,}")
