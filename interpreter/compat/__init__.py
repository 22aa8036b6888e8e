"""Classes that stand in for the interpreters of LiteRT and of the tflite-micro package."""
