"""Compiles a model to C.

`lowering` turns the configured graph into layers, and `emitters/` give each a loop over rows and
its kernels. `memory/` orders the rows and places them in the arena. `program` writes the files.
"""

from microtwin.codegen import text
from microtwin.codegen.costs import CompiledCost, estimate_cost
from microtwin.codegen.layer import Core, Target
from microtwin.codegen.lowering import graph_for_compiling
from microtwin.codegen.program import Program, compile_graph, describe_ports
from microtwin.codegen.text import byte_list, comment, identifier, string
