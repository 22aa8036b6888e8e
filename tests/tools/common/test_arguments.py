import pytest

import microtwin
from microtwin.schema import UsageError, names_wrong_arguments
from support.digits import DIGITS, INT8


@pytest.mark.parametrize(
    "function, args, keywords, message",
    [
        ("calibrate", [None], {}, "logs cannot be None"),
        ("check_golden", [INT8, 3], {}, "golden cannot be 3"),
        ("check_model", [INT8], {"limits": None}, "limits cannot be None.*Limits"),
        ("evaluate", [None, DIGITS / "test_set.npz"], {"against": INT8}, "cannot be read from"),
        ("export_firmware", [None], {}, "models cannot be None"),
        ("inspect_model", [INT8], {"target": 3}, "target cannot be 3"),
        ("measure_shared_memory", [str(INT8)], {}, "must be a list"),
        ("optimize_model", [INT8], {"extra_work": "10%"}, "extra_work cannot be '10%'.*float"),
        ("profile", [INT8, []], {}, "interpreter cannot be .*Interpreter"),
        ("quantize", [[0.5], 0.1], {}, "tensor cannot be 0.1"),
        ("run_model", [INT8], {"seed": 0.5}, "seed cannot be 0.5"),
    ],
)
def test_a_wrong_argument_is_named(function, args, keywords, message):
    with pytest.raises(UsageError, match=message):
        getattr(microtwin, function)(*args, **keywords)


def test_a_failure_that_no_argument_explains_stays_as_it_is():
    @names_wrong_arguments
    def faulty(scale: float, names: list[str] | None = None) -> None:
        len(scale)

    with pytest.raises(TypeError, match="has no len"):
        faulty(1, ["a"])
