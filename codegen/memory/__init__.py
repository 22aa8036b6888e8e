"""The order in which rows are computed, and where each lies in the arena.

A layer is a loop whose every iteration reads and writes a few rows. `runs` cuts the model into runs
of layers and orders each depth first. `placement` gives each row an offset for as long as it is
live, so outputs grow over consumed inputs with no rule for overlap. `validator` replays the result.
"""

from microtwin.codegen.memory.loops import Access, Loop, Storage
from microtwin.codegen.memory.planning import Call, Schedule, plan_rows
from microtwin.codegen.memory.validator import validate
