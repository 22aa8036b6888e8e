"""The oldest TFLM that runs a model rightly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date

from microtwin.devices.build import Build
from microtwin.devices.esp_nn.builds import KNOWN_WRAPPERS, NAMED_VERSIONS, esp_build
from microtwin.devices.reference.history import LIMITS, PINNED, Limit
from microtwin.devices.rules import operator_names
from microtwin.devices.tail import configured_nodes
from microtwin.interpreter import Graph, Node
from microtwin.schema import Location


@dataclass(frozen=True, slots=True)
class OldestTflm:
    """The youngest limit of TFLM's history that a model meets."""

    day: str
    """Upstream TFLM is free of it from this day on, written as 2024-09-27."""
    esp_tflite_micro: str | None
    """The first release of Espressif's port that is. None if there is none yet."""
    location: Location
    reason: str


def oldest_tflm(graph: Graph, build: Build | None = None) -> OldestTflm | None:
    """Return the youngest limit of TFLM's history that the model meets, or None.

    With a build, the history is that of its kernels, as it compiles them.
    """
    nodes = configured_nodes(graph)
    for limit, node in _limits_met(nodes, build):
        port = None if limit.fixed == PINNED or limit not in LIMITS else _oldest_port(nodes)
        return OldestTflm(str(limit.fixed), port, node.location(), limit.defect.message)
    return None


def oldest_day(graph: Graph, build: Build) -> date:
    """Return the day before which TFLM is certain to fail on a model that this build runs."""
    nodes = configured_nodes(graph)
    days = [limit.fixed for limit, _ in _limits_met(nodes, build) if not limit.defect.doubt]
    if build.library.name == "esp-nn":
        days.append(_port(_oldest_port(nodes)).tflm.day)
    return max((day for day in days if day <= build.tflm.day), default=date.min)


def _limits_met(nodes: Sequence[Node], build: Build | None) -> Iterator[tuple[Limit, Node]]:
    """Yield each limit with the first node that meets it, the youngest first."""
    runs = dict.fromkeys(LIMITS, nodes)
    if build and build.library.name == "cmsis-nn":
        from microtwin.devices.cmsis_nn import history

        wrapped = [node for node in nodes if build.library_of(node) is build.library]
        runs |= dict.fromkeys(history.LIMITS, wrapped)
    for limit in sorted(runs, key=lambda limit: limit.fixed, reverse=True):
        defect, operators = limit.defect, operator_names(limit.defect.operators)
        if build and (build.tflm.day < limit.since or defect.name in build.library.lifts):
            continue
        if build and not build.tflm.settle_assertion(defect):
            continue
        met = (node for node in runs[limit] if node.name in operators and defect.applies_to(node))
        if node := next(met, None):
            yield limit, node


def _port(release: str) -> Build:
    return esp_build("ansi", release, NAMED_VERSIONS[""].partition("+")[2])[0]


def _oldest_port(nodes: Sequence[Node]) -> str:
    """Return the first esp-tflite-micro to run the nodes. Its own kernels may lag behind."""

    def defects(release: str) -> set[tuple[Node, str]]:
        build = _port(release)
        return {(node, defect.name) for node in nodes for defect in build.defects_of(node)}

    lasting = defects(KNOWN_WRAPPERS[-1])
    return next(release for release in KNOWN_WRAPPERS if defects(release) <= lasting)
