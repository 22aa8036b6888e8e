"""The oldest TFLM that runs a model rightly."""

from collections.abc import Sequence
from dataclasses import dataclass

from microtwin.devices.esp_nn.builds import KNOWN_WRAPPERS, NAMED_VERSIONS, esp_build
from microtwin.devices.reference.history import LIMITS, PINNED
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


def oldest_tflm(graph: Graph) -> OldestTflm | None:
    """Return the youngest limit of TFLM's history that the model meets, or None."""
    nodes = configured_nodes(graph)
    for limit in sorted(LIMITS, key=lambda limit: limit.fixed, reverse=True):
        operators = operator_names(limit.defect.operators)
        for node in nodes:
            if node.name in operators and limit.defect.applies_to(node):
                port = None if limit.fixed == PINNED else _oldest_port(nodes)
                return OldestTflm(str(limit.fixed), port, node.location(), limit.defect.message)
    return None


def _oldest_port(nodes: Sequence[Node]) -> str:
    """Return the first esp-tflite-micro to run the nodes. Its own kernels may lag behind."""
    library = NAMED_VERSIONS[""].partition("+")[2]

    def defects(release: str) -> set[tuple[Node, str]]:
        build = esp_build("ansi", release, library).build
        return {(node, defect.name) for node in nodes for defect in build.defects_of(node)}

    lasting = defects(KNOWN_WRAPPERS[-1])
    return next(release for release in KNOWN_WRAPPERS if defects(release) <= lasting)
