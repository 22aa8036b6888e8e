"""A plugin that registers the C function of dead_zone.c, once that is built."""

from pathlib import Path

from microtwin.interpreter import load_c_kernel, register_custom_op

register_custom_op("DeadZone", load_c_kernel(Path(__file__).with_name("dead_zone.so")))
