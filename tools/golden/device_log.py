"""Checking what a device printed against a golden. Its golden.c computes the same checksums."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import isfinite

import numpy as np

from microtwin import schema
from microtwin.schema import DEFAULT_LIMITS, Array, InputError, Limits, Location, ModelSource
from microtwin.tools.common import comparison
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE, Difference, Tolerance
from microtwin.tools.common.layers import match_layers, outline_of_model
from microtwin.tools.golden import checking
from microtwin.tools.golden.checking import NO_LAYERS, GoldenReport
from microtwin.tools.golden.storage import Golden, GoldenSource, golden_id, load_golden, read_source
from microtwin.tools.io.files import PathLike
from microtwin.tools.io.log_lines import LogLine, Session, read_sessions

_FAILED_STEPS = {
    "reset": "could not set up the model; its arena may be too small",
    "input": "has an input of another size",
    "invoke": "failed to invoke the model",
    "output": "has an output of another size",
}


def checksum(values: Array) -> int:
    """Return the CRC-32 of the bytes, or for floats the bits of a weighted sum, as their last bits
    differ between machines."""
    if values.dtype != np.float32:
        return zlib.crc32(values.tobytes())
    mixed = np.arange(1, values.size + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    # Scattered signs and sizes from 0.5 to 1: no value goes unseen, and errors seldom cancel.
    weights = np.where(mixed >> 31, -1, 1) * ((mixed >> 16 | 0x8000) / 65536)
    with np.errstate(all="ignore"):
        return int(np.float32((weights * values.ravel()).sum()).view(np.uint32))


def sum_allowance(values: Array, tolerance: Tolerance) -> float:
    """Return how far a float layer's sum may be off. Errors of random sign add in quadrature."""
    if not isfinite(expected := _as_float(checksum(values))):
        return 0.0
    each = comparison.float_allowance(values, tolerance)
    return float(np.linalg.norm(each)) + abs(expected) * 2**-22


def is_judged(values: Array, tolerance: Tolerance) -> bool:
    """Return whether a layer's checksum counts. A CRC allows no tolerance."""
    return values.dtype == np.float32 or not tolerance.steps


def _as_float(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))


@schema.names_wrong_arguments
def check_log(
    log: PathLike | bytes,
    golden: GoldenSource,
    *,
    model: ModelSource | None = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    limits: Limits = DEFAULT_LIMITS,
) -> GoldenReport:
    """Judge the log of an exported self-test, given as a path or as bytes.

    Operators are numbered as in `model`, else as in the golden. A log that shows no difference
    but does not end with a whole self-test raises an InputError.
    """
    golden = load_golden(golden, limits=limits)
    data, where = read_source(log, limits)
    judge, changed = _Judge(golden, tolerance, where), None
    if model is not None:
        model = schema.load_model(model, limits=limits)
        current, changed = outline_of_model(model), checking.model_changed(golden, model)
        checking.require_same_ports(golden, current)
        judge.outputs = current.outputs
        judge.layers |= match_layers(golden._outline, current)

    sessions = _sessions_of(data, golden_id(golden), where)
    for number, judged in enumerate(sessions, 1):  # The first that differs counts, or the last.
        first, differences = comparison.gather_differences(judge.differences(judged), golden.resets)
        notes = [f"this is self-test {number} of {len(sessions)} in the log"] * (len(sessions) > 1)
        if first:
            break
    fault = judge.fault(judged)
    if fault and first is None:
        raise InputError(fault, where)

    reported = {line.index for line in judged if line.kind == "layer"}
    compared = sum(is_judged(golden.layers[number], tolerance) for number in reported)
    if fault:
        notes.insert(0, f"the log {fault}")
    if first and not golden.layers:
        notes.append(NO_LAYERS)
    if len(reported) < len(golden.layers):
        notes.append(f"the log has {len(reported)} of the golden's {len(golden.layers)} layers")
    if compared < len(reported):
        notes.append("checksums of integer layers allow no tolerance, so they were left out")
    return GoldenReport(
        passed=first is None,
        first_difference=first,
        differences=differences,
        runs=len({line.run for line in judged if line.kind in ("layer", "output")}),
        layers_compared=compared,
        tolerance=tolerance,
        model_changed=changed,
        arena=None,
        notes=tuple(notes),
    )


def _sessions_of(log: bytes, golden: str, where: Location) -> list[Session]:
    owners = read_sessions(log, b"MTG1")
    if golden in owners:
        return owners[golden]
    if owners:
        message = f"comes from the golden {[*owners][-1]}, but this golden is {golden}"
        raise InputError(message, where, "Export this golden and flash again")
    fix = "Capture the output of the code from `microtwin export --golden`"
    raise InputError("has no intact line of the self-test, which start with MTG1", where, fix)


class _Judge:
    """Reads sessions. The device's own verdict counts for nothing: only its numbers do."""

    def __init__(self, golden: Golden, tolerance: Tolerance, where: Location) -> None:
        self._golden, self._tolerance, self._where = golden, tolerance, where
        self.outputs = golden._outline.outputs
        self.layers = dict(enumerate(golden._outline.layers))
        """What to call each of the golden's layers."""

    def fault(self, session: Session) -> str | None:
        """Return why the session is incomplete, or None if it is complete."""
        last = session[-1]
        for line in session:
            if line.kind == "error":
                step = _FAILED_STEPS.get(line.value, "failed")
                return f"shows that in run {line.run} the device {step}{self._progress(session)}"
        if last.kind != "end":
            return f"stops before the self-test's end{self._progress(session)}"
        if lost := last.number + 1 - len(session):
            return f"has lost or garbled {lost:,} of the self-test's {last.number + 1:,} lines"
        outputs = {(line.run, line.index) for line in session if line.kind == "output"}
        if len(outputs) != self._golden.runs * len(self.outputs):
            return "lacks some of the golden's outputs"
        return None

    def _progress(self, session: Session) -> str:
        for line in reversed(session):
            if line.kind == "layer":
                layer = self.layers[line.index]
                return f", after operator {layer.operator} ({layer.opcode}) of run {line.run}"
        return ""

    def differences(self, session: Session) -> Iterator[Difference | None]:
        dumps: dict[tuple[int, int], list[str]] = defaultdict(list)
        for line in session:
            self._validate(line)
            if line.kind == "data":
                dumps[line.run, line.index].append(line.value)
        whole = self.fault(session) is None
        golden, recorded = self._golden, self._golden._outline
        # An output's values say more than its layer's checksum.
        measured = set()
        for line in (line for line in session if line.kind == "output"):
            dump = bytes.fromhex("".join(dumps.pop((line.run, line.index), ())))
            expected = golden.outputs[line.index][line.run, ...]
            if int(line.value, 16) == zlib.crc32(expected.tobytes()):
                continue
            if len(dump) == expected.nbytes and int(line.value, 16) == zlib.crc32(dump):
                measured.add((line.run, recorded.outputs[line.index].tensor.index))
                yield self._compare_output(line, dump)
            elif whole:
                message = f"lacks the values of output {line.index} in run {line.run}"
                raise InputError(message, self._where)
        reached = defaultdict(set)
        for line in (line for line in session if line.kind == "layer"):
            reached[line.index].add(line.run)
            if (line.run, recorded.layers[line.index].tensor.index) not in measured:
                yield self._compare_layer(line)
        for number, runs in reached.items() if whole else ():
            due = np.flatnonzero(golden.layers_reached > number)
            if missed := set(due.tolist()) - runs:
                yield checking.reach_difference(self.layers[number], min(missed), reached=False)

    def _compare_output(self, line: LogLine, dump: bytes) -> Difference | None:
        expected = self._golden.outputs[line.index][line.run, ...]
        actual = np.frombuffer(dump, expected.dtype).reshape(expected.shape)
        tensor = self._golden._outline.outputs[line.index].tensor
        named = self.outputs[line.index]
        # The device stores values as the golden does, whatever the model given for names says.
        stored = replace(tensor, index=named.tensor.index, name=named.tensor.name)
        layer = replace(named, tensor=stored)
        return comparison.compare(tensor, expected, layer, actual, line.run, self._tolerance)

    def _compare_layer(self, line: LogLine) -> Difference | None:
        layer, expected = self.layers[line.index], self._golden.layers[line.index][line.run, ...]
        if line.index >= self._golden.layers_reached[line.run]:
            return checking.reach_difference(layer, line.run, reached=True)
        if not is_judged(expected, self._tolerance):
            return None
        recorded, found = checksum(expected), int(line.value, 16)
        if expected.dtype != np.float32:
            passes = found == recorded
        elif isfinite(total := _as_float(recorded)):
            passes = abs(_as_float(found) - total) <= sum_allowance(expected, self._tolerance)
        else:
            passes = not isfinite(_as_float(found))
        return None if passes else comparison.difference_at(layer, line.run, "its checksum differs")

    def _validate(self, line: LogLine) -> None:
        counts = {"layer": len(self.layers), "output": len(self.outputs), "data": len(self.outputs)}
        if line.kind not in counts:
            return
        digits = len(line.value)
        if (
            line.run >= self._golden.runs
            or line.index >= counts[line.kind]
            or line.value.strip("0123456789abcdef")
            or (digits % 2 if line.kind == "data" else digits != 8)
        ):
            message = f"has a line, number {line.number}, that does not fit the golden"
            raise InputError(message, self._where)
