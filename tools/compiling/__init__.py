"""Compiling a model to C that needs no runtime."""

from microtwin.tools.compiling.sources import CompileReport, Figure, compile_model

__all__ = ["CompileReport", "Figure", "compile_model"]
