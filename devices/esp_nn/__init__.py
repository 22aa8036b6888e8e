"""Espressif's ESP-NN, as the kernels of esp-tflite-micro call it."""
