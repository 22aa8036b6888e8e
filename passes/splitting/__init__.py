"""Lowering the peak of the arena by running layers in tiles of rows or in groups of channels.

This is patch-based inference, spelt with stock operators. In the order in which the work is done:

- `network` lists the layers, with the bytes that are live at each.
- `search` chooses which runs of consecutive layers to rewrite, as a shortest path.
- `options` proposes the ways to rewrite one run: first as optimistic estimates, then measured.
- `tiles` and `channels` write the calls of one such way, and `programs` finds their live bytes.
- `costs` asks a `CostModel` what each call takes, and is all that those four know of the device.
- `splitter` builds the best few choices, plans their arenas and keeps the smallest.
- `advice` says what bounds the result, and what `optimize` could do for a model over budget.
"""

from microtwin.passes.splitting.advice import (
    Bottleneck,
    find_bottleneck,
    find_remedy,
    with_int8_inputs,
)
from microtwin.passes.splitting.splitter import (
    DEFAULT_EXTRA_WORK,
    REWRITES,
    Splitter,
    multiply_adds,
)
