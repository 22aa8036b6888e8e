"""Every family's generated cases in one list."""

import runpy
from functools import cache

from support.cases import Family
from support.shared import ROOT


@cache
def all_cases():
    modules = sorted((ROOT / "tests" / "interpreter" / "ops").rglob("test_*.py"))
    values = [value for module in modules for value in runpy.run_path(str(module)).values()]
    return [case for value in values if isinstance(value, Family) for case in value.cases]
