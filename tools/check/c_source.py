"""What a compiler makes of the C array that held a model."""

from collections.abc import Iterator

from microtwin.interpreter import Cause, Finding, Verdict
from microtwin.schema import Location, Model

_ALIGNMENT = 4
"""TFLM reads the flatbuffer's 32-bit fields where they lie."""


def array_findings(model: Model) -> Iterator[Finding]:
    array, where = model.declaration, Location(model.source)
    if array is None:
        return
    fix = f"Declare it as alignas(16) const unsigned char {array.name}[], as microtwin export does"
    if not array.holds_its_bytes:
        written = "one byte" if array.written_bytes == 1 else f"{array.written_bytes} bytes"
        message = (
            f"{array.name} has {written} in each {array.element_type} element, "
            "so the compiled array is no model"
        )
        yield Finding(Verdict.TFLM_REFUSES, Cause.ARRAY, where, message, fix)
    if array.alignment is not None and array.alignment < _ALIGNMENT:
        message = f"{array.name} is not aligned, on which many cores fault"
        doubt = "the linker may happen to align it"
        yield Finding(Verdict.TFLM_MISBEHAVES, Cause.ARRAY, where, message, fix, doubt)
    if not array.is_const:
        message = f"{array.name} is not const, so its {len(model.data):,} bytes take RAM as well"
        doubt = "there may be RAM to spare"
        yield Finding(Verdict.TFLM_MISBEHAVES, Cause.ARRAY, where, message, fix, doubt)
