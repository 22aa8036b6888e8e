"""Runs a peer in a forked child for each request, since either can abort or corrupt its heap."""

import os
import pickle
import re
import signal
import sys
import tempfile
from functools import partial

import numpy as np

_ARENA_BYTES = 96 << 20


def run_tflm(model, runs, tensors, log):
    from tflite_micro.python.tflite_micro import runtime

    def load(config):
        return runtime.Interpreter.from_bytes(model, None, _ARENA_BYTES, config)

    interpreter = load(runtime.InterpreterConfig.kAllocationRecording)
    interpreter.print_allocations()
    log.seek(0)
    head = int(re.search(rb"Arena allocation head (\d+)", log.read())[1])
    if tensors:
        interpreter = load(runtime.InterpreterConfig.kPreserveAllTensors)
    output_count = runtime.schema_fb.Model.GetRootAs(model).Subgraphs(0).OutputsLength()
    outputs, traces = [], []
    for inputs in runs:
        for position, values in enumerate(inputs):
            interpreter.set_input(values, position)
        interpreter.invoke()
        outputs.append([np.array(interpreter.get_output(i)) for i in range(output_count)])
        traces.append({i: np.array(interpreter.GetTensor(i, 0)["tensor_data"]) for i in tensors})
    return {"outputs": outputs, "traces": traces, "head": head}


def run_litert(model, runs, tensors, log, kernels="BUILTIN_REF"):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=model,
        experimental_op_resolver_type=OpResolverType[kernels],
        experimental_preserve_all_tensors=bool(tensors),
    )
    interpreter.allocate_tensors()
    outputs, traces = [], []
    for inputs in runs:
        for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        outputs.append(
            [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]
        )
        traces.append({i: interpreter.get_tensor(i) for i in tensors})
    return {"outputs": outputs, "traces": traces, "head": None}


def answer(run, seconds, *request):
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as result:
        child = os.fork()
        if not child:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            signal.alarm(seconds)
            try:
                pickle.dump(run(*request, log), result)
                result.flush()
            except Exception as error:
                os.write(2, repr(error).encode())
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        result.seek(0)
        return (status, log.read().decode(errors="replace")) if status else (0, pickle.load(result))


def serve(peer):
    if peer == "tflm":
        import tflite_micro.python.tflite_micro.runtime  # noqa: F401
    else:
        import ai_edge_litert.interpreter  # noqa: F401
    runs = {"tflm": run_tflm, "litert": run_litert, "xnnpack": partial(run_litert, kernels="AUTO")}
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        pickle.dump(answer(runs[peer], *request), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
