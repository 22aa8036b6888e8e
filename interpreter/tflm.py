"""Import this in the place of `tflite_micro.runtime`."""

from microtwin.interpreter.compat.tflm import Interpreter, InterpreterConfig

__all__ = ["Interpreter", "InterpreterConfig"]
