"""The exported self-test, fed with the layers that the TFLM wheel computes."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import InputError
from microtwin.tools.golden import Tolerance, check_log, record_golden, save_golden
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8
from support.networks import with_negated_weights
from support.peers import needs_tflm, run_tflm
from support.programs import needs
from support.self_test import compile_self_test, run_self_test

pytestmark = [needs("gcc"), needs_tflm]


class Device:
    def __init__(self, folder, model, **options):
        interpreter = Interpreter(model)
        self.model, self.runs = model.read_bytes(), random_runs(interpreter, 2)
        self.golden = record_golden(model, self.runs, layers=True)
        self.tensors = [op.outputs[0] for op in interpreter.model.main.operators]
        self.program = compile_self_test(folder, model, self.golden, **options)

    def run(self, model=None, tamper=lambda layers, outputs: None):
        answer = run_tflm(model or self.model, self.runs, self.tensors)
        tamper(answer.traces[-1], answer.outputs[-1])
        inputs = [run[0] for run in self.runs]
        return run_self_test(self.program, zip(inputs, answer.traces, answer.outputs, strict=True))


@pytest.fixture(scope="module", params=[INT8, FLOAT], ids=["int8", "float"])
def device(request, tmp_path_factory):
    return Device(tmp_path_factory.mktemp("firmware"), request.param)


def test_a_sound_device_passes_amid_noise(device, tmp_path):
    status, log = device.run()
    lines = [
        b"[12:00:%02d.000] \x1b[0;32m%s\x1b[0m\r\nwifi: \xff up\r\n" % pair
        for pair in enumerate(log.splitlines())
    ]
    (tmp_path / "serial.txt").write_bytes(b"boot\r\n" + b"".join(lines))
    save_golden(device.golden, tmp_path / "g.npz")
    result = microtwin(
        "golden", "check", tmp_path / "g.npz", "--log", tmp_path / "serial.txt", "--json"
    )
    assert (status, result.status, result.json["layers_compared"]) == (0, 0, 7)


@pytest.mark.parametrize("operator", [0, 3, 6])
def test_one_corrupted_value_names_its_layer(device, operator):
    def corrupt(layers, outputs):
        layers[device.tensors[operator]].flat[5] += np.int8(1)
        outputs[0] = layers[device.tensors[-1]]

    status, log = device.run(tamper=corrupt)
    first = check_log(log, device.golden).first_difference
    assert (status, first.operator, first.run) == (1, operator, 1)


def test_a_changed_weight_names_the_first_of_the_layers_that_differ(device):
    status, log = device.run(with_negated_weights(device.model, 2))
    report = check_log(log, device.golden, model=device.model)
    assert (status, report.first_difference.operator) == (1, 2)
    assert len(report.differences) > 1


def test_no_part_of_a_log_passes(device):
    lines = device.run()[1].splitlines(keepends=True)
    for cut in range(len(lines)):
        for partial in (
            lines[:cut],
            lines[:cut] + lines[cut + 1 :],
            [*lines[:cut], lines[cut][:-5]],
        ):
            with pytest.raises(InputError):
                check_log(b"".join(partial), device.golden)


def test_the_log_of_another_golden_is_refused(device):
    other = record_golden(device.model, device.runs[:1])
    with pytest.raises(InputError, match="comes from the golden"):
        check_log(device.run()[1], other)


@pytest.mark.parametrize(("steps", "status"), [(1, 1), (2, 0)])
def test_device_and_desktop_apply_the_same_tolerance(tmp_path, steps, status):
    def nudge(layers, outputs):
        outputs[0].flat[outputs[0].argmin()] += 2

    device = Device(tmp_path, INT8, tolerance=Tolerance(steps))
    found, log = device.run(tamper=nudge)
    report = check_log(log, device.golden, tolerance=Tolerance(steps))
    assert (found, report.passed) == (status, not status)
