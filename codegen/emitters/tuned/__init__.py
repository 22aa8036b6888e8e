"""Faster emitters for the layers that take most of the time. Each leaves the rest to the next."""

from microtwin.codegen.emitters.tuned import (
    binary,
    dsp_convolution,
    dsp_depthwise,
    floats,
    helium_depthwise,
    helium_maps,
    helium_pools,
    helium_products,
    portable,
    quantizing,
)
