"""Rewrites from one `Model` to another."""

from typing import TYPE_CHECKING

from microtwin import load_on_use

if TYPE_CHECKING:
    from microtwin.passes.chains import find_chains
    from microtwin.passes.input_shapes import InputShapes, with_input_shapes
    from microtwin.passes.rewrite import Change, Rewrite
    from microtwin.passes.simplify.sweeps import simplify_model
    from microtwin.passes.stripping import strip
    from microtwin.passes.tolerance import FLOAT_TOLERANCE, channel_scales, value_scales
    from microtwin.passes.verification import added_findings, compare, verify
else:
    __getattr__ = load_on_use(globals())
