"""The runtime graph, its nodes, the two dispatch tables and the arithmetic that kernels share.

The names here are those that nearly every operator and kernel needs.
"""

from microtwin.interpreter.core.findings import Cause as Cause
from microtwin.interpreter.core.node import Node as Node
from microtwin.interpreter.core.operands import Execute as Execute
from microtwin.interpreter.core.operands import Operands as Operands
from microtwin.interpreter.core.registry import configures as configures
from microtwin.interpreter.core.traits import Trait as Trait
from microtwin.interpreter.core.type_rules import each as each
