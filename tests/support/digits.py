"""The example model and its files."""

from support.shared import ROOT

DIGITS = ROOT / "examples" / "digits"
INT8 = DIGITS / "digits_int8.tflite"
FLOAT = DIGITS / "digits_float.tflite"
LABELS = DIGITS / "labels.txt"
TEST_SET = DIGITS / "test_set.npz"
