"""What one firmware can load: the operators that it registers, and what else it demands."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from microtwin.devices.defects import Defect
from microtwin.interpreter import CONFIGURE_CUSTOM, Cause, Finding, Node, Verdict
from microtwin.schema import InputError, Location, Model, Op, read_text

OperatorSource = str | os.PathLike[str] | Iterable[str]
"""A file with a list of operators or with a resolver's Add calls, or the names themselves."""

NOT_REGISTERED = "not-registered"

_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "TFLM_DECODE": "AddDecode",
    "TFLite_Detection_PostProcess": "AddDetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    "ethos-u": "AddEthosU",
}
_COMMENTS = re.compile(
    r'("[^"\n]*")|//[^\n]*|/\*.*?\*/|#\s*if\s+0\b.*?#\s*(?:endif|else)', re.DOTALL
)
_ADD_CALL = re.compile(r"(?:\.|->)\s*Add([A-Z]\w*)\s*\(([^;()]*)")


def method_name(name: str) -> str:
    """Return the method of MicroMutableOpResolver that registers one of TFLM's operators."""
    signal = name.startswith("Signal")
    regular = name.removeprefix("Signal") if signal else name.title().replace("_", "")
    return _IRREGULAR_METHODS.get(name, f"Add{regular}")


@dataclass(frozen=True, slots=True)
class Firmware:
    """An application whose resolver is fixed."""

    name: str
    operators: Mapping[str, str | None]
    """Each registered operator, with the only input type that its registration takes, if any."""
    fix: str | None = None
    """What to do about a missing operator, if the user cannot add it to the resolver."""
    demands: Callable[[Model], Iterator[Finding]] | None = None
    """Finds what else keeps the firmware from loading a model."""

    def missing_kernel(self, node: Node, has_typed_kernels: bool) -> Defect | None:
        """Return why the resolver has no kernel for the node, or None if it has one."""
        name, only = node.name, self.operators.get(node.name)
        if name not in self.operators:
            message, custom = f"{self.name} does not register {name}", f'AddCustom("{name}", ...)'
            call = f"{method_name(name)}()" if name in _tflm_names() else custom
            fix = self.fix or f"Add {call} to your resolver"
        elif only and has_typed_kernels and only != node.data.type:
            message = f"{self.name} registers only the {only} kernel of {name}"
            fix = f"Call {method_name(name)}() with no argument"
        else:
            return None
        verdict = Verdict.TFLM_REFUSES
        return Defect(NOT_REGISTERED, name, message, fix, verdict, cause=Cause.RESOLVER)


def read_firmware(source: OperatorSource) -> Firmware:
    """Return the firmware that registers the operators in a file or a list."""
    if not isinstance(source, str | os.PathLike):
        return Firmware("the firmware", dict.fromkeys(spell_operators(source, "operators")))
    text, where = read_text(source), Location(str(source))
    code = _COMMENTS.sub(r"\1", text)
    if re.search(r"[(;]", listed := re.sub(r"#[^\n]*", "", code)):
        operators = dict(_add_calls(code))
    else:
        operators = dict.fromkeys(spell_operators(re.findall(r"\w[\w-]*", listed), str(source)))
    if not operators:
        fix = "List one name a line, such as CONV_2D, or pass the C++ file with the Add calls"
        raise InputError("names no operators", where, fix)
    sizes = re.findall(r"MicroMutableOpResolver\s*<\s*(\d{1,4})\s*>", code)
    if sizes and sum(map(int, sizes)) < len(operators):
        message = f"adds {len(operators)} operators to a resolver with room for {sizes[0]}"
        raise InputError(message, where, f"Declare a MicroMutableOpResolver<{len(operators)}>")
    return Firmware(Path(source).name, operators)


def spell_operators(names: Iterable[str], where: str) -> list[str]:
    """Return the names as TFLM spells them. Any other is a custom operator's."""
    known, spelt = _spellings(), []
    for name in names:
        if not (found := known.get(_spelling(name.removeprefix("BuiltinOperator_")))):
            warn_if_misspelt(name, where)
        spelt.append(found or name)
    return spelt


def warn_if_misspelt(name: str, where: str) -> None:
    """Warn about a name that is nearly one of TFLM's. It may still be a custom operator's."""
    known = {operator.upper(): operator for operator in sorted(_tflm_names())}
    close = get_close_matches(name.upper(), known, 1, 0.6 if name.isupper() else 0.8)
    if close and name not in _tflm_names():
        message = f"{name} is not an operator of TFLM, and is taken for a custom one"
        warnings.warn(f"{where}: {message}. Did you mean {known[close[0]]}?", stacklevel=1)


def _tflm_names() -> set[str]:
    return {*Op.__members__, *CONFIGURE_CUSTOM, "ethos-u"}


def _spelling(name: str) -> str:
    return name.replace("_", "").casefold()


def _spellings() -> dict[str, str]:
    return {_spelling(form): name for name in _tflm_names() for form in (name, method_name(name))}


def _add_calls(code: str) -> Iterator[tuple[str, str | None]]:
    known = _spellings()
    for method, argument in _ADD_CALL.findall(code):
        if method == "Custom" and (quoted := re.match(r'\s*"(.+?)"', argument)):
            yield quoted[1], None
        elif name := known.get(_spelling(f"Add{method}")):
            typed = re.search(r"Register_\w+?_(INT8|INT16)(?:_INT16)?\s*$", argument)
            yield name, typed[1].lower() if typed else None


# ESPHome's micro_wake_word component, as of 2026.

_ESPHOME_OPERATORS = (
    *(Op.ADD, Op.ASSIGN_VARIABLE, Op.AVERAGE_POOL_2D, Op.CALL_ONCE, Op.CONCATENATION, Op.CONV_2D),
    *(Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.LOGISTIC, Op.MAX_POOL_2D, Op.MEAN, Op.MUL),
    *(Op.PACK, Op.PAD, Op.QUANTIZE, Op.READ_VARIABLE, Op.RESHAPE, Op.SPLIT_V, Op.STRIDED_SLICE),
    Op.VAR_HANDLE,
)
_ESPHOME_VARIABLES = 20
_OWN_FIRMWARE = "For a firmware of your own, name the versions, as in esp32-s3@1.3.3+1.1.2"


def count_resource_variables(model: Model) -> int:
    """Return the count that the firmware passes to `MicroResourceVariables::Create`."""
    handles = (op for s in model.subgraphs for op in s.operators if op.opcode == Op.VAR_HANDLE)
    return len({(op.options.container, op.options.shared_name) for op in handles})


def _wake_word_demands(model: Model) -> Iterator[Finding]:
    def blocker(defect: str, message: str, fix: str) -> Finding:
        where = Location(model.source)
        return Finding(Verdict.TFLM_REFUSES, Cause.RESOLVER, where, message, fix, defect=defect)

    main = model.main
    first, result = ([main.tensors[i] for i in ports[:1]] for ports in (main.inputs, main.outputs))
    if [(t.type, len(t.shape), t.shape[::2]) for t in first] != [("int8", 3, (1, 40))]:
        message = "ESPHome loads only wake words, whose input is int8 [1, n, 40]"
        yield blocker("esphome-input", message, _OWN_FIRMWARE)
    if [(t.type, t.shape) for t in result] != [("uint8", (1, 1))]:
        message = "ESPHome loads only wake words, whose output is uint8 [1, 1]"
        yield blocker("esphome-output", message, _OWN_FIRMWARE)
    if (count := count_resource_variables(model)) > _ESPHOME_VARIABLES:
        message = f"it has {count} resource variables; ESPHome has room for {_ESPHOME_VARIABLES}"
        yield blocker("esphome-variables", message, "Use fewer streaming layers")


ESPHOME = Firmware(
    "ESPHome",
    {operator.name: None for operator in _ESPHOME_OPERATORS},
    f"Replace this layer, since no setting adds an operator. {_OWN_FIRMWARE}",
    _wake_word_demands,
)
