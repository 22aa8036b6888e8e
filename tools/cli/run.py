"""microtwin run"""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import typer

from microtwin.interpreter import Interpreter
from microtwin.schema import InputError, Tensor, UsageError
from microtwin.schema.tensor import Array
from microtwin.tools.cli.input_options import (
    InputsArgument,
    LabelsOption,
    RandomOption,
    SeedOption,
    gather_inputs,
    with_input_options,
)
from microtwin.tools.cli.options import (
    AllocatorOption,
    ArithmeticOption,
    InplaceOption,
    JsonOption,
    LimitOption,
    ModelArgument,
    PluginOption,
    TargetOption,
    open_model,
    parse_limits,
    parse_targets,
)
from microtwin.tools.cli.terminal import print_json, print_table, say
from microtwin.tools.cli.verdicts import warn_about_tflm
from microtwin.tools.files import refuse_overwrite, write_arrays
from microtwin.tools.inputs import InputOptions, dequantize, read_labels
from microtwin.tools.inputs.quantization import is_quantized
from microtwin.tools.inputs.scores import class_count, class_scores
from microtwin.tools.inspection.summary import summarize_tensor

app = typer.Typer()

_MOST_RUNS_SHOWN = 10
_MOST_VALUES_SHOWN = 64


@app.command()
@with_input_options
def run(
    model: ModelArgument,
    inputs: InputsArgument = None,
    *,
    random: RandomOption = None,
    seed: SeedOption = 0,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="OUT.npz", help="Save output_0, output_1 and so on."
        ),
    ] = None,
    labels: LabelsOption = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many classes to show.")] = 3,
    allocator: AllocatorOption = "static",
    inplace: InplaceOption = False,
    target: TargetOption = None,
    arithmetic: ArithmeticOption = "tflm",
    plugin: PluginOption = None,
    limit: LimitOption = None,
    json: JsonOption = False,
    input_options: InputOptions,
) -> None:
    """Run a model on files or random inputs."""
    loaded = open_model(model, plugin, limit)
    if output:
        refuse_overwrite(output, [model, labels, *(inputs or ()), *(plugin or ())])

    def prepared(runs: int) -> Interpreter:
        interpreter = Interpreter(
            loaded,
            allocator=allocator,
            inplace=inplace,
            target=parse_targets(target),
            arithmetic=arithmetic,
            limits=parse_limits(limit),
            expected_runs=runs,
        )
        interpreter.prepare()
        return interpreter

    # A fault of the model comes before any of the inputs, which then decide whether `native` pays.
    interpreter = prepared(random or 1)
    runs = gather_inputs(inputs, interpreter.inputs, random, seed, input_options)
    if len(runs) > (random or 1):
        interpreter = prepared(len(runs))
    names = _names_by_output(labels, interpreter.outputs) if labels else {}
    warn_about_tflm(interpreter.findings)

    start = time.perf_counter()
    results = [interpreter.run(*arrays) for arrays in runs]
    seconds = (time.perf_counter() - start) / len(runs)

    if output:
        stacks = (
            np.stack(arrays) if len(runs) > 1 else arrays[0]
            for arrays in zip(*results, strict=True)
        )
        write_arrays(output, {f"output_{i}": stack for i, stack in enumerate(stacks)})
    if json:
        print_json(
            {
                "outputs": [asdict(summarize_tensor(tensor)) for tensor in interpreter.outputs],
                "runs": [_describe(result, interpreter.outputs, names, top) for result in results],
                "allocator": allocator,
                "arena_bytes": interpreter.arena_bytes,
                "seconds_per_run": seconds,
            }
        )
        return
    for number, result in enumerate(results[:_MOST_RUNS_SHOWN]):
        if len(results) > 1:
            say(f"run {number}")
        _print_run(result, interpreter.outputs, names, top)
    if len(results) > _MOST_RUNS_SHOWN:
        say(f"and {len(results) - _MOST_RUNS_SHOWN:,} more runs; -o or --json gives them all")
    held = "planned tensors" if allocator == "static" else "the heap's peak"
    say(f"arena: {interpreter.arena_bytes:,} bytes ({held})")
    say(f"time: {seconds * 1e3:,.3f} ms a run on this computer")


def _names_by_output(path: str, outputs: Sequence[Tensor]) -> dict[int, list[str]]:
    """The names belong to the first output that has as many classes."""
    faults = []
    for position, tensor in enumerate(outputs):
        if classes := class_count(tensor):
            try:
                return {position: read_labels(path, classes)}
            except InputError as fault:
                faults.append(fault)
    found = ", ".join(tensor.describe() for tensor in outputs)
    raise faults[0] if faults else UsageError(f"--labels needs a vector of scores, not {found}")


def _top_classes(stored: Array, tensor: Tensor, names: list[str], top: int) -> list[dict[str, Any]]:
    scores = class_scores(stored[np.newaxis], tensor)[0]
    ranked = np.argsort(-scores, kind="stable")[:top]
    return [{"class": int(i), "label": names[i], "score": float(scores[i])} for i in ranked]


def _describe(
    result: list[Array], outputs: list[Tensor], names: dict[int, list[str]], top: int
) -> dict[str, Any]:
    ranked = (_top_classes(result[i], outputs[i], names[i], top) for i in names)
    return {
        "outputs": result,
        "real_outputs": list(map(dequantize, result, outputs)),
        "top": next(ranked, None),
    }


def _print_run(
    result: list[Array], outputs: list[Tensor], names: dict[int, list[str]], top: int
) -> None:
    for position, (stored, tensor) in enumerate(zip(result, outputs, strict=True)):
        say(f"output_{position} {tensor.describe()}: {_values(stored)}")
        if position in names:
            ranked = _top_classes(stored, tensor, names[position], top)
            print_table(
                ("class", "label", "score"),
                ((entry["class"], entry["label"], f"{entry['score']:.4f}") for entry in ranked),
            )
        elif is_quantized(tensor):
            say(f"  as real values: {_values(dequantize(stored, tensor))}")


def _values(array: Array) -> str:
    def listed(values: Array) -> str:
        return " ".join(f"{v:.6g}" if isinstance(v, float) else str(v) for v in values.tolist())

    flat = array.reshape(-1)
    if flat.size <= _MOST_VALUES_SHOWN:
        return listed(flat)
    extremes = f"from {listed(flat[[flat.argmin()]])} to {listed(flat[[flat.argmax()]])}"
    return f"{listed(flat[:8])} ... ({flat.size:,} values, {extremes}, largest at {flat.argmax()})"
