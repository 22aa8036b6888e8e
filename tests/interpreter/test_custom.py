"""Custom operators as functions, classes and C, and plugins."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from microtwin.interpreter import (
    Interpreter,
    Kernel,
    load_c_kernel,
    load_plugin,
    register_custom_op,
)
from microtwin.schema import ExecutionError, ModelError, UsageError
from support.builder import Builder

X = np.arange(4, dtype=np.float32)


def model(*names, output=(4,), **options):
    b = Builder()
    tensor = b.input((4,))
    for position, name in enumerate(names, 1):
        source, tensor = tensor, (b.output if position == len(names) else b.tensor)(output)
        b.custom(name, [source], [tensor], **options)
    return b.build()


def double(inputs, outputs, userdata):
    outputs[0][...] = 2 * inputs[0]


def with_kernel(kernel, data=None, **options):
    interpreter = Interpreter(data or model("Mine"), **options)
    interpreter.register_custom_op("Mine", kernel)
    return interpreter


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_a_function_gets_views_quantisation_and_options(allocator):
    b = Builder()
    inputs = [b.input((2, 3), "int8", 0.5, -3), None, b.constant([7], "int32")]
    b.custom("Mine", inputs, [b.output((3, 2), "int16", 0.25)], raw=b"\0\1\xff")
    calls = []

    def kernel(inputs, outputs, userdata):
        calls.append(userdata)
        assert [(x.shape, x.dtype.name) for x in (inputs[0], *outputs)] == [
            ((2, 3), "int8"),
            ((3, 2), "int16"),
        ]
        assert (inputs[0].quantization.zero_point, outputs[0].quantization.scale) == (-3, 0.25)
        assert (inputs[1].size, inputs[2].quantization) == (0, None)
        outputs[0][...] = inputs[0].T * inputs[2]

    values = np.arange(6, dtype=np.int8).reshape(2, 3)
    (result,) = with_kernel(kernel, b.build(), allocator=allocator).run(values)
    assert result.tolist() == (values.T * 7).tolist()
    assert calls == [b"\0\1\xff"]


def test_registration_is_for_one_interpreter_and_beats_the_process():
    assert with_kernel(double).run(X)[0].tolist() == [0, 2, 4, 6]
    with pytest.raises(ModelError, match=r"operator 0 \(Mine\).*register_custom_op\('Mine'"):
        Interpreter(model("Mine")).prepare()
    register_custom_op("Mine", lambda inputs, outputs, userdata: outputs[0].fill(9))
    assert Interpreter(model("Mine")).run(X)[0].tolist() == [9] * 4
    assert with_kernel(double).run(X)[0].tolist() == [0, 2, 4, 6]


def test_each_node_has_its_own_instance():
    class Count(Kernel):
        def configure(self, node):
            assert node.name == "Mine"
            self.step = node.attributes["step"]
            self.total = node.state((), np.float32, initial=1)

        def execute(self, io):
            self.total += self.step
            io.output[...] = io.inputs[0] + self.total

    interpreter = with_kernel(Count, model("Mine", "Mine", step=2))
    assert [interpreter.run(X)[0][0] for _ in range(2)] == [6, 10]
    interpreter.reset()
    assert interpreter.run(X)[0][0] == 6


@pytest.mark.parametrize(("allocator", "size"), [("static", 32 + 112), ("dynamic", 32 + 100)])
def test_scratch_is_in_the_arena(allocator, size):
    class Reverse(Kernel):
        def configure(self, node):
            self.slot = node.request_scratch(100)

        def execute(self, io):
            staged = io.scratch[self.slot].view(np.float32)[:4]
            staged[...] = io.inputs[0][::-1]
            io.output[...] = staged

    interpreter = with_kernel(Reverse, allocator=allocator)
    assert interpreter.run(X)[0].tolist() == [3, 2, 1, 0]
    assert interpreter.arena_bytes == size


def test_a_kernel_infers_a_shape_that_the_file_leaves_out():
    class Repeat(Kernel):
        def configure(self, node):
            node.set_output_shape((2, *node.input(0).shape))

        def execute(self, io):
            io.output[...] = io.inputs[0]

    assert with_kernel(Repeat, model("Mine", output=())).run(X)[0].shape == (2, 4)
    with pytest.raises(ModelError, match=r"operator 0 \(Mine\).*\[4\].*inputs give \[2, 4\]"):
        with_kernel(Repeat).prepare()


def test_duplicate_and_late_registration():
    interpreter = with_kernel(double)
    with pytest.raises(UsageError, match="'Mine' is already registered"):
        interpreter.register_custom_op("Mine", double)
    interpreter.prepare()
    with pytest.raises(UsageError, match=r"'Other'.*already prepared"):
        interpreter.register_custom_op("Other", double)
    with pytest.raises(UsageError, match="invalid kernel"):
        register_custom_op("Other", 3)


def test_a_failed_prepare_can_be_mended():
    interpreter = Interpreter(model("Mine"))
    with pytest.raises(ModelError):
        interpreter.run(X)
    interpreter.register_custom_op("Mine", double)
    assert interpreter.run(X)[0][1] == 2


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_an_exception_names_the_node(allocator):
    def fussy(inputs, outputs, userdata):
        outputs[0][...] = 1 // int(inputs[0][0])

    interpreter = with_kernel(fussy, allocator=allocator)
    with pytest.raises(ExecutionError, match=r"operator 0 \(Mine\).*ZeroDivisionError") as caught:
        interpreter.run(X)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert interpreter.run(X + 1)[0].tolist() == [1] * 4


def test_inputs_are_read_only():
    with pytest.raises(ExecutionError, match="read-only"):
        with_kernel(lambda inputs, outputs, userdata: inputs[0].fill(0)).run(X)


def test_configure_failures_name_the_node():
    class Broken(Kernel):
        def configure(self, node):
            node.attributes["missing"]

    class Integers(Kernel):
        types = ("int8 -> int8",)

    with pytest.raises(ModelError, match=r"operator 0 \(Mine\).*KeyError: 'missing'"):
        with_kernel(Broken).prepare()
    with pytest.raises(ModelError, match="the input is float32; it must be int8"):
        with_kernel(Integers).prepare()


C_PROBE = """
#include <stddef.h>
#include <stdint.h>
struct info { enum { ANY } dtype; int32_t rank; int32_t dims[6]; };
struct operand { struct info type; void *allocation; };
struct params { size_t ninputs; struct operand *inputs; size_t noutputs; struct operand *outputs; };
void probe(struct params *p, char *userdata, size_t size) {
  int32_t *out = p->outputs[0].allocation;
  struct operand *last = &p->inputs[p->ninputs - 1];
  int32_t seen[] = {p->ninputs, p->noutputs, p->inputs[0].type.dtype, last->type.dtype,
                    last->type.rank, last->type.dims[1], ((int8_t *)last->allocation)[5],
                    size, userdata[2]};
  for (int i = 0; i < 9; i++) out[i] = seen[i];
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_c_layout(tmp_path):
    library = tmp_path / "probe.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=C_PROBE, text=True, check=True)
    b = Builder()
    inputs = [b.input((4,)), b.constant([[1, 2, 3], [4, 5, -6]], "int8", 1.0)]
    b.custom("Mine", inputs, [b.output((9,), "int32")], raw=b"\0\0\x2a")
    (seen,) = with_kernel(load_c_kernel(library, "probe"), b.build()).run(X)
    assert seen.tolist() == [2, 1, 0, 6, 2, 3, -6, 3, 42]
    with pytest.raises(UsageError, match="cannot load the C function 'eval'"):
        load_c_kernel(library)


PLUGIN = """
from microtwin.interpreter import register_custom_op
register_custom_op("Mine", lambda inputs, outputs, userdata: outputs[0].fill(7))
"""


def test_a_plugin_file_loads_once(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    for _ in range(2):
        load_plugin(tmp_path / "plugin.py")
    assert Interpreter(model("Mine")).run(X)[0][0] == 7


def test_broken_plugins_are_named(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(UsageError, match=r"broken\.py raised ZeroDivisionError"):
        load_plugin(tmp_path / "broken.py")
    with pytest.raises(UsageError, match="no_such_plugin"):
        load_plugin("no_such_plugin")


def test_an_installed_plugin_loads_by_entry_point(tmp_path):
    (tmp_path / "firmware_ops.py").write_text(PLUGIN)
    metadata = tmp_path / "firmware_ops-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: firmware-ops\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[microtwin.plugins]\nops = firmware_ops\n")
    (tmp_path / "m.tflite").write_bytes(model("Mine"))
    script = (
        "from microtwin.interpreter import Interpreter\n"
        "print(Interpreter('m.tflite', target='fallback').run([0, 0, 0, 0])[0])"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.strip() == b"[7. 7. 7. 7.]"
