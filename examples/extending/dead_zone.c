/* A C kernel: zeroes each int8 value whose magnitude is under the first byte of the options.
 * Build it with: cc -shared -fPIC dead_zone.c -o dead_zone.so */

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

/* The same layout as ONE's nnfw_operand and nnfw_custom_kernel_params. */
typedef struct {
  int dtype;
  int32_t rank;
  int32_t dims[6];
  void *data;
} operand;

typedef struct {
  size_t input_count;
  operand *inputs;
  size_t output_count;
  operand *outputs;
} kernel_params;

void eval(kernel_params *params, char *options, size_t options_size) {
  const operand *input = &params->inputs[0];
  const int8_t *source = input->data;
  int8_t *result = params->outputs[0].data;
  int threshold = options_size ? (uint8_t)options[0] : 0;
  size_t count = 1;
  for (int32_t axis = 0; axis < input->rank; axis++) count *= (size_t)input->dims[axis];
  for (size_t i = 0; i < count; i++) result[i] = abs(source[i]) < threshold ? 0 : source[i];
}
