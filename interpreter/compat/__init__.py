"""Classes that stand in for LiteRT's and the TFLM wheel's interpreters."""
