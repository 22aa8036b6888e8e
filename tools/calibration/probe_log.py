"""Reading the probe's log, MTP1. docs/calibrate.md describes its lines."""

from collections.abc import Iterator
from dataclasses import dataclass

from microtwin.devices import SPARE_REQUESTS, WORD, Allocations, Sizes, count_resource_variables
from microtwin.interpreter import Graph
from microtwin.schema import InputError, Limits, Location, ModelError
from microtwin.tools.common.model_outline import unpack_outline
from microtwin.tools.io.log_lines import LogLine, Session, read_sessions

_CAPTURE_AGAIN = "Capture the log again, at a lower baud rate if need be"


@dataclass(frozen=True, slots=True)
class ProbedModel:
    """What the probe saw of one model. The tuples follow `graph.all_nodes`."""

    graph: Graph
    """The graph of the model without its weights."""
    exported_for: str
    """The name of the device given to `export`, or ""."""
    sizes: dict[str, int]
    """The fields of `Sizes` that this model shows."""
    allocations: tuple[Allocations, ...]
    """Each operator's allocations, with scratch rounded up to 16."""
    head: int
    tail: int
    runs: int
    ticks_per_second: int
    calls: tuple[int, ...]
    ticks: tuple[int, ...]
    """Each operator's ticks over all runs, without the operators of called subgraphs."""


def read_probe_log(log: bytes, where: Location, limits: Limits) -> Iterator[ProbedModel]:
    """Yield what the last complete session shows of each model."""
    owners = read_sessions(log, b"MTP1")
    if not owners:
        fix = "Capture the output of the code from `microtwin export --probe`"
        raise InputError("has no intact line of the probe, which start with MTP1", where, fix)
    for sessions in owners.values():
        whole = [session for session in sessions if not _fault(session, where)]
        if not whole and (fault := _fault(sessions[-1], where)):
            raise fault
        try:
            yield _ProbeReader(whole[-1], where).read(limits)
        except (ValueError, ModelError) as error:
            message = f"shows allocations that no known TFLM makes ({error})"
            raise InputError(message, where, "Write this device's profile yourself") from None
    starts = (session[0] for sessions in owners.values() for session in sessions)
    if len(owners) < (models := max(line.index for line in starts if line.kind == "begin")):
        message = f"has only {len(owners)} of the probe's {models} models"
        raise InputError(message, where, _CAPTURE_AGAIN)


def _fault(session: Session, where: Location) -> InputError | None:
    last = session[-1]
    if last.kind == "failed":
        message = f"shows that {last.value} failed, in an arena of {last.run:,} bytes"
        return InputError(message, where, "Give the probe a larger arena, and see microtwin check")
    if last.kind != "end":
        return InputError("is cut off before the probe's end", where, _CAPTURE_AGAIN)
    if lost := last.number + 1 - len(session):
        message = f"has lost or garbled {lost:,} of the probe's {last.number + 1:,} lines"
        return InputError(message, where, _CAPTURE_AGAIN)
    return None


class _ProbeReader:
    """Follows the order in which TFLM allocates, and raises ValueError where the log leaves it."""

    def __init__(self, session: Session, where: Location) -> None:
        self._lines = session[::-1]
        self._where = where

    def _all(self, *kinds: str) -> list[LogLine]:
        found = []
        while self._lines and self._lines[-1].kind in kinds:
            found.append(self._lines.pop())
        return found

    def _one(self, kind: str) -> LogLine:
        if not self._lines or self._lines[-1].kind != kind:
            raise ValueError(f"a line `{kind}` is missing")
        return self._lines.pop()

    def _takes(self, after: str | None = None) -> tuple[int, ...]:
        if after:
            self._one(after)
        return tuple(line.run for line in self._all("take"))

    def read(self, limits: Limits) -> ProbedModel:
        if (pointer := self._one("begin").run) != WORD:
            message = f"comes from a machine with {8 * pointer}-bit pointers"
            raise InputError(message, self._where, "Run the probe on the 32-bit device")
        model, device = unpack_outline("".join(line.value for line in self._all("model")), limits)
        graph = Graph(model, limits=limits)
        tensors = sum(len(subgraph.tensors) for subgraph in model.subgraphs)
        if not (tensors and graph.all_nodes):
            raise ValueError("the model is empty")
        sizes = {line.value: line.run for line in self._all("size")}
        sizes |= self._structures(graph, tensors)
        options = [sum(self._takes("options")) for _ in graph.all_nodes]
        init = [self._takes("init") for _ in graph.all_nodes]
        prepare = [(self._takes("prepare"), self._one("head")) for _ in graph.all_nodes]
        requests = [line.run // sizes["scratch_request"] - SPARE_REQUESTS for _, line in prepare]
        _, lifetimes, _ = (line for line in self._all("take", "borrow") if line.kind == "borrow")
        sizes["lifetime"] = lifetimes.run // max(tensors + requests[-1], 1)
        buffers = [line.run for line in self._all("buffer")]
        scratch = buffers[len(buffers) - requests[-1] :]
        allocations = tuple(
            Allocations(option, data, taken, tuple(scratch[first:last]), (), 0, line.index)
            for option, data, (taken, line), first, last in zip(
                options, init, prepare, [0, *requests[:-1]], requests, strict=True
            )
        )
        *_, head = self._all("head")
        self._takes()
        tail, clock = self._one("used").index, self._one("clock")
        times = [self._one("time") for _ in graph.all_nodes]
        if not sizes.keys() <= set(Sizes.__slots__):
            raise ValueError("it names unknown structures")
        calls, ticks = zip(*((line.run, line.index) for line in times), strict=True)
        return ProbedModel(
            graph, device, sizes, allocations, head.run, tail, clock.run, clock.index, calls, ticks
        )

    def _structures(self, graph: Graph, tensors: int) -> dict[str, int]:
        sizes, subgraphs = {"allocator": sum(self._takes("objects"))}, len(graph.nodes)
        state = self._takes("state")
        if variables := count_resource_variables(graph.model):
            sizes["resource_variables"], each = state
            sizes["resource_variable"] = each // variables
        (sizes["model"],) = self._takes("load")
        sizes["scratch_request"] = max(self._one("head").run // SPARE_REQUESTS, 1)
        records, *arrays = self._takes()
        return sizes | {
            "subgraph": records // subgraphs,
            "tensor": sum(arrays[:subgraphs]) // tensors,
            "node": sum(arrays[subgraphs:]) // len(graph.all_nodes),
        }
