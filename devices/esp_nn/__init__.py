"""Espressif's ESP-NN, as the kernels of esp-tflite-micro call it."""

from microtwin.devices.esp_nn.defects import LONGEST_DENSE_ROW
from microtwin.devices.esp_nn.paths import TILED_PADDED_BYTES
from microtwin.devices.work import stored_bytes
