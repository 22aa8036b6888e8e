"""The methods of TFLM's MicroMutableOpResolver."""

from microtwin.interpreter import CONFIGURE, CONFIGURE_CUSTOM
from microtwin.schema import Op

_IRREGULAR = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "TFLM_DECODE": "AddDecode",
    "TFLite_Detection_PostProcess": "AddDetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    "ethos-u": "AddEthosU",
}


def resolver_method(opcode: int, name: str) -> str | None:
    """None for an operator that TFLM has no kernel for."""
    if opcode == Op.CUSTOM:
        known = name == "ethos-u" or (name in CONFIGURE_CUSTOM and CONFIGURE_CUSTOM[name].types)
    else:
        known = opcode in CONFIGURE and CONFIGURE[opcode].types
    return method_name(name) if known else None


def method_name(name: str) -> str:
    signal = name.startswith("Signal")
    regular = name.removeprefix("Signal") if signal else name.title().replace("_", "")
    return _IRREGULAR.get(name, f"Add{regular}")
