"""Random rewrites of random networks, whether or not a search would choose them."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from microtwin.devices import load_device
from microtwin.interpreter.core.graph import Graph
from microtwin.passes.planning.audit import audit_plan
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.planner import OfflinePlanner, Request
from microtwin.passes.planning.sharing import find_needs
from microtwin.passes.rewrite import Rewrite
from microtwin.passes.splitting.channels import Groups
from microtwin.passes.splitting.costs import CostCache, TflmCosts
from microtwin.passes.splitting.network import LayerRun, Network
from microtwin.passes.splitting.options import GroupExplorer, TileExplorer
from microtwin.passes.splitting.splitter import build
from microtwin.passes.splitting.tiles import Tiles
from microtwin.passes.tiling.layers import TilePadding
from microtwin.passes.verification import written
from microtwin.schema import load_model
from support.branching import branching_network
from support.generated import all_cases
from support.peers import needs_tflm, run_tflm
from support.splitting import assert_equal_on_the_wheel, bits

pytestmark = [needs_tflm, pytest.mark.xdist_group("random splits")]

DEVICE = load_device("cortex-m4")
SEEDS = range(70)
CASES_EACH = 2


def random_option(rng, network, region, costs):
    layers = region.layers
    if GroupExplorer.suits(region) and rng.random() < 0.6:
        recipe = Groups(int(rng.integers(1, 4)), TilePadding(rng.choice(list(TilePadding))))
        return GroupExplorer(network, region, costs).measure(recipe)
    if not region.can_tile:
        return None
    halves = np.arange(-2, layers[-1].height, 0.5)
    cuts = np.unique(rng.choice(halves, rng.choice([1, 2, 3, 14])))
    recomputed = frozenset(layer.result.index for layer in layers if rng.random() < 0.4)
    edges = tuple(TilePadding(rng.choice(layer.padding)) for layer in layers)
    recipe = Tiles(tuple(cuts.tolist()), bool(rng.integers(2)), recomputed, edges)
    return TileExplorer(network, region, costs).measure(recipe)


@cache
def randomly_split(seed):
    """The options, and the planned model."""
    rng, level = np.random.default_rng(seed), Level.OVERLAP if seed % 4 == 0 else Level.INPLACE
    graph = Graph(load_model(branching_network(seed)[0]))
    network = Network(graph, find_needs(graph, DEVICE, level), range(len(graph.nodes[0])))
    costs, options, start = CostCache(graph, TflmCosts(graph.all_nodes, DEVICE, level)), [], 0
    borders = list(filter(network.is_border, range(len(network.layers) + 1)))
    while later := [border for border in borders if border > start]:
        end = later[0]
        if network.layers[start].node.operator.index not in network.fixed:
            ends = [at for at in later if LayerRun(network, start, at).can_tile] or [end]
            end = int(rng.choice(ends[: rng.integers(1, 9)]))
            options.append(random_option(rng, network, LayerRun(network, start, end), costs))
        start = end
    options = list(filter(None, options))
    rewrite = build(Rewrite.unchanged(graph.model), network, options)
    origins = {tensor.index: tensor.index for tensor in graph.model.main.tensors}
    request = Request(DEVICE, level, reorder=False, copies=True, origins=origins)
    return options, OfflinePlanner(Graph(rewrite.model), request.after(rewrite)).search(
        0.01
    ).finish()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_rewrite_gives_the_same_bits(seed):
    (model, runs), (_, planned) = branching_network(seed), randomly_split(seed)
    assert not planned.graph.findings
    assert not audit_plan(planned.graph, DEVICE)
    assert_equal_on_the_wheel(model, written(planned.rewrite.model).data, runs)


def test_the_operators_that_the_networks_lack():
    """On the kernels' own cases, which vary types, ranks, options and broadcasts."""
    names = "BATCH_MATMUL SOFTMAX MEAN ARG_MAX DEPTH_TO_SPACE EXPAND_DIMS SQUEEZE QUANTIZE SPLIT_V"
    tried, operators = dict.fromkeys(names.split(), 0), {}
    for case in sorted(all_cases(), key=lambda case: case.seed):
        family = case.generator, str(case.kind)
        if family in operators and tried.get(operators[family], CASES_EACH) >= CASES_EACH:
            continue
        model, runs, _ = case.build()
        loaded = load_model(model)
        name = operators[family] = " ".join(op.name for op in loaded.main.operators)
        if name not in tried or (graph := Graph(loaded)).findings:
            continue
        network = Network(graph, find_needs(graph, DEVICE, Level.INPLACE), [0])
        region = LayerRun(network, 0, len(network.layers))
        rng = np.random.default_rng(case.seed)
        costs = CostCache(graph, TflmCosts(graph.all_nodes, DEVICE, Level.INPLACE))
        if not network.fixed and (option := random_option(rng, network, region, costs)):
            split = written(build(Rewrite.unchanged(graph.model), network, [option]).model)
            found, expected = (run_tflm(data, runs).outputs for data in (split.data, model))
            assert bits(found) == bits(expected), case.id
            tried[name] += len(split.main.operators) > 1
    assert all(tried.values()), tried


def test_the_seeds_reach_every_kind_of_layer():
    seen = Counter()
    for option in (option for seed in SEEDS for option in randomly_split(seed)[0]):
        for layer in option.explorer.region.layers:
            kind = type(option.recipe).__name__
            seen.update((f"{kind} {layer.node.name}", f"{kind} {type(layer).__name__}"))
            seen[f"{kind} {type(layer.result).__name__}"] += 1
    tiles = "Planar WindowedLayer Padded SplitOff Gathered SLICE STRIDED_SLICE TRANSPOSE_CONV MUL"
    tiles += " RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR AVERAGE_POOL_2D MAX_POOL_2D RESHAPE"
    tiles += " FULLY_CONNECTED CONCATENATION"
    wanted = [f"Tiles {name}" for name in tiles.split()]
    wanted += ["Groups CONV_2D", "Groups DEPTHWISE_CONV_2D", "Groups FULLY_CONNECTED"]
    assert not [name for name in wanted if not seen[name]]
