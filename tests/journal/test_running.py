"""What is kept of each series on the way, for best values that may be asked for later."""

import numpy as np

from unilog.journal.blocks import Block
from unilog.journal.curves.running import Bests


def test_blocks_of_a_middling_size_do_not_pile_up():
    bests = Bests()
    for first in range(0, 50_000, 1_000):
        steps = list(range(first, first + 1_000))
        values = np.array(steps, float)[:, None].repeat(10, axis=1)
        bests.note(Block(tuple("abcdefghij"), values, steps, [0] * 1_000, [0.0] * 1_000, [1.0] * 1_000, steps))
        assert len(bests.unseen) < 5
    bests.see_all()
    assert (bests.extremes["j"].lowest, bests.extremes["j"].highest) == (0, 49_999)
