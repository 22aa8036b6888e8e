"""Rewriting what a device refuses or miscomputes into stock operators that it gets right."""

from microtwin.passes.repair.catalog import Fidelity, allowed_repairs
from microtwin.passes.repair.rounds import Stage, fix_flags, repair_model, with_spare_tensor
