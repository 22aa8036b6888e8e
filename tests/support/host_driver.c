/* Runs a compiled model named net on the inputs in stdin, and writes what it computes to stdout.
 *
 * Both are streams of 32-bit numbers and bytes. There are two instances: one runs, one is traced. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef INPUT_ROWS
#define FED , int (*)(void *, int, int, void *), void *
#define FEED , read_row, NULL
#else
#define FED
#define FEED
void *net_input(void *arena, int index);
#endif
void net_reset(void *arena);
int net_run(void *arena FED);
int net_trace(void *arena FED, void (*)(int, size_t, const void *, size_t));
const void *net_output(const void *arena, int index);

#ifdef __SANITIZE_ADDRESS__
enum { GUARD = 0 }; /* The sanitiser's own guards see reads too. */
#else
enum { GUARD = 256 };
#endif

static struct {
  uint8_t *data;
  size_t bytes, row_bytes;
  int next_row;
} inputs[256];

static size_t number(void) {
  int32_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(10);
  return (size_t)value;
}

static void record(int tensor, size_t offset, const void *data, size_t bytes) {
  const int32_t head[3] = {tensor, (int32_t)offset, (int32_t)bytes};
  fwrite(head, sizeof head, 1, stdout);
  if (bytes) fwrite(data, 1, bytes, stdout);
}

#ifdef INPUT_ROWS
static int read_row(void *context, int input, int row, void *destination) {
  (void)context;
  if (row != inputs[input].next_row++) exit(11);
  memcpy(destination, inputs[input].data + row * inputs[input].row_bytes, inputs[input].row_bytes);
  return 0;
}
#endif

static uint8_t rubbish(size_t at, int instance) { return (uint8_t)((at * 2654435761u >> 13) + 77 * instance); }

int main(void) {
  const size_t size = number(), runs = number(), input_count = number(), output_count = number();
  size_t output_bytes[256];
  uint8_t *arenas[2];
  for (size_t i = 0; i < input_count; ++i) {
    inputs[i].bytes = number();
    inputs[i].row_bytes = number();
    inputs[i].data = malloc(inputs[i].bytes + 1);
  }
  for (size_t i = 0; i < output_count; ++i) output_bytes[i] = number();
  for (int instance = 0; instance < 2; ++instance) {
    uint8_t *block = malloc(size + 2 * GUARD);
    for (size_t at = 0; at < size + 2 * GUARD; ++at) block[at] = rubbish(at, instance);
    net_reset(arenas[instance] = block + GUARD);
  }
  for (size_t run = 0; run < runs; ++run) {
    const int resets = (int)number();
    for (size_t i = 0; i < input_count; ++i)
      if (fread(inputs[i].data, 1, inputs[i].bytes, stdin) != inputs[i].bytes) exit(10);
    for (int instance = 0; instance < 2; ++instance) {
      uint8_t *arena = arenas[instance];
      if (resets) net_reset(arena);
      for (size_t i = 0; i < input_count; ++i) {
        inputs[i].next_row = 0;
#ifndef INPUT_ROWS
        memcpy(net_input(arena, (int)i), inputs[i].data, inputs[i].bytes);
#endif
      }
      const int status = instance ? net_trace(arena FEED, record) : net_run(arena FEED);
      for (size_t i = 0; i < output_count && !status; ++i)
        record(-2, i, net_output(arena, (int)i), output_bytes[i]);
      record(-1, (size_t)status, NULL, 0);
      for (size_t at = 0; at != GUARD; ++at)
        if ((arena - GUARD)[at] != rubbish(at, instance) ||
            arena[size + at] != rubbish(GUARD + size + at, instance))
          exit(12);
    }
  }
  return 0;
}
