"""Fits the kernel libraries' instruction formulas, and rewrites their `instructions.json`.

    PYTHONPATH=tests:bench python -m fitting.fit FOLDER

FOLDER holds the models of `layers`, and an `instructions.json` with what each took on each build:
{"model.tflite": {"m4-cmsis": {"per_operator": [instructions, ...]}}}. A count is that of the last
run, for an operator of the main subgraph without those that it calls; for WHILE, of one turn.
"""

import json
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from microtwin.devices import load_device
from microtwin.devices.work import CALL, TIMES, kernel_name, term_value
from microtwin.interpreter.core.graph import Graph
from microtwin.schema import load_model

BUILDS = {
    "m4-ref": "cortex-m4",
    "m4-cmsis": "cortex-m4-cmsis-nn",
    "m55-cmsis": "cortex-m55-cmsis-nn",
    "m0-cmsis": "cortex-m0-cmsis-nn",
    "m55-ref": "cortex-m55-cmsis-nn@reference",
    "m0-ref": "cortex-m0-cmsis-nn@reference",
}
FOLDS = 4
FEWEST_LAYERS = 8
EXACT = 0.003
"""An error that is not worth another term."""


def is_computed(node, device, instructions):
    """A kernel that goes wrong may skip its work, or do other work."""
    spoiled = any(defect.doubt is None for defect in device.build.defects_of(node))
    returned_early = node.name == "CONV_2D" and instructions < 550 + node.multiply_adds / 16
    return not (spoiled or returned_early)


def read_layers(folder):
    """{(table's file, core, kernel): [(work, instructions)]}"""
    devices = {build: load_device(name) for build, name in BUILDS.items()}
    layers = defaultdict(list)
    for name, builds in json.loads((folder / "instructions.json").read_text()).items():
        nodes = Graph(load_model(folder / name)).nodes[0]
        for build, measured in builds.items():
            device = devices[build]
            for node, instructions in zip(nodes, measured["per_operator"], strict=False):
                if not is_computed(node, device, instructions):
                    continue
                formulas = device.build.library_of(node).formulas
                work = formulas.work(node)
                key = formulas.table, device.core, kernel_name(node, work.path)
                layers[key].append((work, instructions))
    return layers


def candidate_terms(work):
    """The simplest come first."""
    choices = (product(*([None, *loop] for loop in nest)) for nest in work.nests)
    terms = {tuple(filter(None, choice)): None for nest in choices for choice in nest}
    return [TIMES.join(term) or CALL for term in sorted(terms, key=len)]


def distinct_columns(matrix):
    """Those that are not zero, nor a multiple of an earlier one."""
    norms = np.linalg.norm(matrix, axis=0)
    unit = matrix / np.maximum(norms, 1e-30)
    repeats = (np.triu(unit.T @ unit, 1) > 1 - 1e-12).any(axis=0)
    return np.flatnonzero((norms > 0) & ~repeats)


def sparse_fit(matrix):
    """Non-negative weights that bring each row's sum near 1, with no term that does not pay."""
    rows, scales = len(matrix), np.maximum(np.linalg.norm(matrix, axis=0), 1e-30)
    reduced = np.linalg.qr(np.column_stack([matrix / scales, np.ones(rows)]), mode="r")

    def solve(columns):
        weights, residual = nnls(reduced[:, columns], reduced[:, -1], maxiter=100 * len(columns))
        used = weights > 0
        # Schwarz's criterion.
        price = rows * np.log(residual**2 / rows + EXACT**2) + np.log(rows) * used.sum()
        return price, columns[used], weights[used]

    best = solve(distinct_columns(matrix))
    while len(best[1]) > 1:
        fewer = (solve(np.delete(best[1], i)) for i in range(len(best[1])))
        simpler = min(fewer, key=lambda found: found[0])
        if simpler[0] > best[0]:
            break
        best = simpler
    weights = np.zeros(matrix.shape[1])
    weights[best[1]] = best[2]
    weights /= scales
    # Least squares of relative errors aim low where the counts scatter.
    return weights / np.exp(np.mean(np.log(np.maximum(matrix @ weights, 1e-3))))


def fit_kernel(layers):
    """Its `error` is that which nine in ten layers stay within when left out of the fit."""
    terms = list(dict.fromkeys(term for work, _ in layers[:20] for term in candidate_terms(work)))
    counted = [(work.counts(), instructions) for work, instructions in layers]
    matrix = np.array([[term_value(t, counts) / n for t in terms] for counts, n in counted])
    folds = [np.arange(len(matrix)) % FOLDS == fold for fold in range(FOLDS)]
    errors = np.concatenate([matrix[out] @ sparse_fit(matrix[~out]) - 1 for out in folds])
    weights = dict(zip(terms, sparse_fit(matrix), strict=True))
    return {
        "error": round(float(np.quantile(np.abs(errors), 0.9)), 3),
        "terms": {term: float(f"{weight:.4g}") for term, weight in weights.items() if weight},
    }


def write_tables(layers):
    tables = defaultdict(lambda: defaultdict(list))
    for (path, core, kernel), measured in sorted(layers.items()):
        if len(measured) >= FEWEST_LAYERS:
            tables[path][core].append(f"{json.dumps(kernel)}: {json.dumps(fit_kernel(measured))}")
    for path, cores in tables.items():
        blocks = (f'"{core}": {{\n' + ",\n".join(rows) + "\n}" for core, rows in cores.items())
        path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    write_tables(read_layers(Path(sys.argv[1])))
