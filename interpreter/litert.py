"""Import this in the place of `ai_edge_litert.interpreter`."""

from microtwin.interpreter.compat.litert import Interpreter, OpResolverType, SignatureRunner

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner"]
