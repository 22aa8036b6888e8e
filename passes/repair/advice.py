"""Which findings `microtwin fix` removes, found by trying it."""

from microtwin.devices import Device
from microtwin.interpreter import Finding, Graph
from microtwin.passes.repair.catalog import allowed_repairs
from microtwin.passes.repair.rounds import Examine, repair_model
from microtwin.passes.verification import finding_kind


def fix_flags(graph: Graph, device: Device, examine: Examine) -> dict[Finding, str]:
    """The flags, "" or "--inexact", with which `fix` writes a model that lacks each finding.

    It is empty if a blocker would remain, since `fix` then writes nothing.
    """
    for flags in ("", "--inexact"):
        stages = repair_model(
            graph, device, examine, allowed_repairs(inexact=bool(flags)), dry=True
        )
        last = stages[-1]
        if not last.blockers:
            left = {finding_kind(f, last.total.trace(f.location)) for f in last.findings}
            found = stages[0].findings
            return {f: flags for f in found if finding_kind(f, f.location) not in left}
    return {}
