import pytest

from microtwin.tools.inputs import InputOptions
from support.cli import microtwin
from support.digits import DIGITS, FLOAT, INT8, LABELS

SAMPLES = "two.png", "three.npy", "four.png", "five.csv", "seven.png"


@pytest.mark.parametrize("model", [INT8, FLOAT], ids=["int8", "float"])
def test_the_example_is_guarded(microtwin_golden, model):
    inputs, options = [DIGITS / name for name in SAMPLES], InputOptions(pixel_range=(0, 1))
    microtwin_golden(model, inputs=inputs, options=options, max_arena_growth=0)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_is_read_as_its_digit(name):
    result = microtwin("run", INT8, DIGITS / name, "--labels", LABELS, "--json")
    assert result.json["runs"][0]["top"][0]["label"] == name.partition(".")[0]
