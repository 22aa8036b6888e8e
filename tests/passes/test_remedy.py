"""The quick answer for a model over budget, against what `optimize` then does."""

import pytest

from microtwin.devices import load_device
from microtwin.devices.arena import as_graph
from microtwin.passes.splitting import find_remedy
from microtwin.tools.optimize import optimize_model
from support.branching import branching_network
from support.digits import INT8
from support.networks import branchy, chain


@pytest.mark.parametrize(
    ("model", "device", "ram", "flags"),
    [
        (branchy(), "cortex-m4", 4000, ""),
        (chain("abc", 1024), "cortex-m4", 6000, "--inplace"),
        (INT8, "cortex-m4", 3300, "--overlap"),
        (INT8, "esp32", 3300, "--split --ram 3300"),
        (INT8, "cortex-m4", 1500, None),
    ],
)
def test_the_mildest_flag_that_fits(model, device, ram, flags):
    remedy = find_remedy(as_graph(model), load_device(device), ram)
    assert remedy.flags == flags
    if remedy.proved:
        options = {flags.removeprefix("--"): True} if flags else {}
        report = optimize_model(model, device=device, **options).report
        assert report.after.minimum <= remedy.minimum <= ram


@pytest.mark.parametrize("seed", [20, 25, 26, 29, 30, 31])
def test_no_flag_goes_below_the_floor(seed):
    model, runs = branching_network(seed)
    remedy = find_remedy(as_graph(model), load_device(None), 0)
    best = optimize_model(
        model,
        split=True,
        overlap=True,
        device="cortex-m4",
        strip=True,
        extra_work=500,
        time_limit=0,
    )
    assert runs[0][0].nbytes < remedy.minimum <= best.report.after.minimum
