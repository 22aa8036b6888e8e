"""Espressif's ESP-NN, as the kernels of esp-tflite-micro call it."""

from microtwin.devices.esp_nn.defects import LONGEST_DENSE_ROW
from microtwin.devices.esp_nn.kernels import TILED_PADDED_BYTES
