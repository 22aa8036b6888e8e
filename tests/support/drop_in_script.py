"""Scripts as users write them, to run unchanged against the real classes and against ours.

Each yields what it sees. Run as a program, it pickles that, since a real class may abort.
"""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np


def raised(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (ValueError, RuntimeError) as error:
        return "ValueError" if isinstance(error, ValueError) else "RuntimeError"
    return None


def ramp(details, start=0):
    values = np.arange(start, start + np.prod(details["shape"])) % 100
    return values.astype(details["dtype"]).reshape(details["shape"])


def of_the_file(interpreter):
    """LiteRT also lists its kernels' temporaries, which have no name."""
    return [details for details in interpreter.get_tensor_details() if details["name"]]


def litert(module, path):
    yield "no model", raised(module.Interpreter)
    yield "no file", raised(module.Interpreter, model_path=f"{path}.missing")
    yield "no flatbuffer", raised(module.Interpreter, model_content=b"something else")
    interpreter = module.Interpreter(
        model_path=path,
        num_threads=1,
        experimental_disable_delegate_clustering=True,
        experimental_default_delegate_latest_features=False,
        experimental_op_resolver_type=module.OpResolverType.BUILTIN_REF,
    )
    yield "details before allocating", interpreter.get_input_details()
    for details in of_the_file(interpreter):
        if details["name"] == "weights":
            yield "constant before allocating", interpreter.get_tensor(details["index"])
    yield "input before allocating", raised(interpreter.get_tensor, 0)
    yield "invoke before allocating", raised(interpreter.invoke)
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    yield "details", (inputs, outputs, of_the_file(interpreter))
    first = inputs[0]["index"]
    yield "wrong type", raised(interpreter.set_tensor, first, ramp(inputs[0]).astype(np.int64))
    yield "wrong shape", raised(interpreter.set_tensor, first, ramp(inputs[0])[None])
    yield "wrong index", raised(interpreter.get_tensor, 1000)
    for step in range(4):
        if step == 2:
            interpreter.reset_all_variables()
        for details in inputs:
            if step % 2:
                interpreter.tensor(details["index"])()[...] = ramp(details, step)
            else:
                interpreter.set_tensor(details["index"], ramp(details, step))
        interpreter.invoke()
        yield f"step {step}", [interpreter.get_tensor(details["index"]) for details in outputs]
        yield f"view {step}", interpreter.tensor(outputs[0]["index"])().copy()
    interpreter.resize_tensor_input(first, inputs[0]["shape"])
    interpreter.allocate_tensors()

    interpreter = module.Interpreter(
        model_content=Path(path).read_bytes(), experimental_preserve_all_tensors=True
    )
    interpreter.allocate_tensors()
    for details in inputs:
        interpreter.set_tensor(details["index"], ramp(details))
    interpreter.invoke()
    for details in of_the_file(interpreter):
        if details["dtype"] is not np.object_:
            yield f"preserved {details['name']}", interpreter.get_tensor(details["index"])

    yield "signatures", interpreter.get_signature_list()
    yield "unknown signature", raised(interpreter.get_signature_runner, "unknown")
    yield "default signature", raised(interpreter.get_signature_runner)
    for key in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(key)
        named = runner.get_input_details()
        yield f"{key} details", (named, runner.get_output_details())
        yield f"{key} result", runner(**{name: ramp(details) for name, details in named.items()})
        yield f"{key} wrong name", raised(runner, unknown=0)


def litert_batches(module, path):
    interpreter = module.Interpreter(
        model_path=path, experimental_op_resolver_type=module.OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    (stored,), (output, *_) = interpreter.get_input_details(), interpreter.get_output_details()
    yield "strictly", raised(interpreter.resize_tensor_input, 0, [2, *stored["shape"][1:]], True)
    for batch in (5, 1):
        interpreter.resize_tensor_input(stored["index"], [batch, *stored["shape"][1:]])
        (details,) = interpreter.get_input_details()
        yield f"{batch} before allocating", (details, raised(interpreter.invoke))
        interpreter.allocate_tensors()
        interpreter.set_tensor(details["index"], ramp(details))
        interpreter.invoke()
        yield batch, (interpreter.get_output_details(), interpreter.get_tensor(output["index"]))
    runner = interpreter.get_signature_runner()
    yield "by signature", runner(in0=ramp(stored | {"shape": [3, *stored["shape"][1:]]}))


def tflm(module, path):
    yield "no model", raised(module.Interpreter.from_bytes, None)
    yield "no file", raised(module.Interpreter.from_file, f"{path}.missing")
    interpreter = module.Interpreter.from_file(path, arena_size=1 << 20)
    details = interpreter.get_input_details(0)
    yield "details", (details, interpreter.get_output_details(0))
    yield "wrong index", raised(interpreter.get_output, -1)
    yield "no input", raised(interpreter.set_input, None, 0)
    yield "wrong type", raised(interpreter.set_input, ramp(details).astype(np.int64), 0)
    yield "wrong shape", raised(interpreter.set_input, ramp(details)[None], 0)
    for step in range(4):
        if step == 2:
            yield "reset", interpreter.reset()
        interpreter.set_input(ramp(details, step), 0)
        yield f"step {step}", (interpreter.invoke(), interpreter.get_output(0))

    config = module.InterpreterConfig.kPreserveAllTensors
    interpreter = module.Interpreter.from_bytes(
        Path(path).read_bytes(), arena_size=1 << 20, intrepreter_config=config
    )
    interpreter.set_input(ramp(details), 0)
    interpreter.invoke()
    for index in range(3):
        yield f"preserved {index}", interpreter.GetTensor(index, 0)


if __name__ == "__main__":
    script, module, path, result = sys.argv[1:]
    seen = dict(globals()[script](importlib.import_module(module), path))
    Path(result).write_bytes(pickle.dumps(seen))
