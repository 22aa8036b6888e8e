"""Compiling an exported self-test against a port that replays given tensors."""

import subprocess

from microtwin.tools.export import export_firmware
from support.programs import STRICT_C

PORT = r"""#include <stdio.h>
#include <stdlib.h>
#include "net_golden.h"

static unsigned char inputs[4][4096], outputs[4][4096], layer[65536];

static int number(void) {
  int value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(9);
  return value;
}
static size_t bytes_into(unsigned char* to) { return fread(to, 1, (size_t)number(), stdin); }
static int reset(void) { return 0; }
static void* input(size_t at, size_t bytes) { return bytes <= 4096 ? inputs[at] : NULL; }
static const void* output(size_t at, size_t bytes) { return bytes ? outputs[at] : NULL; }
static void print(const char* line) { fputs(line, stdout); }

static int invoke(void) {
  int count, position;
  size_t size = bytes_into(layer);
  while (size--)
    if (layer[size] != inputs[0][size]) return 1;
  for (count = number(); count; --count) {
    const int tensor = number();
    net_golden_layer(tensor, layer, bytes_into(layer));
  }
  for (count = number(), position = 0; position < count; ++position) bytes_into(outputs[position]);
  return 0;
}

int main(void) {
  const net_golden_port port = {reset, invoke, input, output, print};
  return net_golden_run(&port) != 0;
}
"""


def compile_self_test(folder, model, golden, **options):
    for name, source in export_firmware(
        [model], "cortex-m4", name="net", golden=golden, **options
    ).items():
        (folder / name).write_text(source)
    (folder / "port.c").write_text(PORT)
    subprocess.run([*STRICT_C, "port.c", "net_golden.c", "-o", "device"], cwd=folder, check=True)
    return folder / "device"


def run_self_test(program, runs):
    """Each run is (the first input, {tensor: values}, outputs). Gives the verdict and the log."""

    def number(value):
        return value.to_bytes(4, "little")

    def sized(array):
        return number(array.nbytes) + array.tobytes()

    script = b""
    for first_input, layers, outputs in runs:
        script += sized(first_input) + number(len(layers))
        script += b"".join(number(index) + sized(values) for index, values in layers.items())
        script += number(len(outputs)) + b"".join(map(sized, outputs))
    result = subprocess.run([program], input=script, capture_output=True)
    return result.returncode, result.stdout
