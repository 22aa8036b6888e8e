"""Rewriting a model into stock operators until `check` passes."""

from microtwin.tools.fix.accounting import AppliedRepair, OutputError
from microtwin.tools.fix.fixing import Fixed, FixReport, fix_model

__all__ = ["AppliedRepair", "FixReport", "Fixed", "OutputError", "fix_model"]
