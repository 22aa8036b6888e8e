"""Rewriting layers into stripes of rows and groups of channels, made of stock operators."""

from microtwin.passes.splitting.bottleneck import Bottleneck, find_bottleneck, with_int8_inputs
from microtwin.passes.splitting.building import REWRITES
from microtwin.passes.splitting.remedy import find_remedy
from microtwin.passes.splitting.splitter import DEFAULT_EXTRA_WORK, Splitter, multiply_adds
