/* Runs compiled models on an emulated core, with no operating system and no start-up library.
 *
 * It follows `script`, and writes records to the host's file "records" by semihosting. Both have the
 * form of host_driver.c's. The linker script gives the addresses. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { GUARD = 256, STACK_WORDS = 8192, MOST_PORTS = 256, MOST_LAYERS = 4096 };
enum { SYS_OPEN = 0x01, SYS_WRITE0 = 0x04, SYS_WRITE = 0x05, SYS_EXIT_EXTENDED = 0x20 };
enum { END_OF_RUN = -1, OUTPUT = -2, COSTS = -3 };

typedef void (*observer)(int, size_t, const void *, size_t);
typedef int (*row_reader)(void *, int, int, void *);

/* `run` is the model's own or its trace. The first ignores the observer in its argument register. */
extern const struct program {
  void (*reset)(void *);
  void *(*input)(void *, int); /* NULL if the model takes its input by rows. */
  union {
    int (*whole)(void *, observer);
    int (*by_rows)(void *, row_reader, void *, observer);
  } run;
  const void *(*output)(const void *, int);
} programs[];
extern const uint8_t script[];
extern uint8_t free_memory[], stack_top[];

static const uint8_t *next = script;
static uintptr_t file;
static struct {
  const uint8_t *data;
  size_t bytes, row_bytes;
  int next_row;
} inputs[MOST_PORTS];
static struct {
  uint32_t stack, ticks_of_a_million, ticks, layer_ticks[MOST_LAYERS];
} costs;

#ifdef __riscv
static uintptr_t semihost(uintptr_t operation, const void *argument) {
  register uintptr_t a0 __asm__("a0") = operation;
  register const void *a1 __asm__("a1") = argument;
  __asm__ volatile(".balign 16\n.option push\n.option norvc\n"
                   "slli zero, zero, 0x1f\nebreak\nsrai zero, zero, 7\n.option pop"
                   : "+r"(a0) : "r"(a1) : "memory");
  return a0;
}

static inline uint32_t ticks(void) {
  uint32_t count;
  __asm__ volatile(".option push\n.option arch, +zicsr\ncsrr %0, minstret\n.option pop" : "=r"(count));
  return count;
}
#define READ_STACK_POINTER "mv %0, sp"
#define COUNT_DOWN "1: addi %0, %0, -1\nbnez %0, 1b"
#else
static uintptr_t semihost(uintptr_t operation, const void *argument) {
  register uintptr_t r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

/* The board's 32-bit counter. SysTick has only 24 bits. */
static inline uint32_t ticks(void) { return *(volatile uint32_t *)COUNTER; }
#define READ_STACK_POINTER "mov %0, sp"
#define COUNT_DOWN ".syntax unified\n1: subs %0, #1\nbne 1b"
#endif

static void stop(const char *complaint) {
  const uintptr_t application_exit[2] = {0x20026, *complaint != 0};
  semihost(SYS_WRITE0, complaint);
  semihost(SYS_EXIT_EXTENDED, application_exit);
}

__attribute__((aligned(4))) void fault(void) { stop("the core took an exception"); }

static size_t number(void) {
  int32_t value;
  memcpy(&value, next, sizeof value);
  next += sizeof value;
  return (size_t)value;
}

static void record(int tensor, size_t offset, const void *data, size_t bytes) {
  const int32_t head[3] = {tensor, (int32_t)offset, (int32_t)bytes};
  semihost(SYS_WRITE, (uintptr_t[]){file, (uintptr_t)head, sizeof head});
  if (bytes) semihost(SYS_WRITE, (uintptr_t[]){file, (uintptr_t)data, bytes});
}

/* A traced model calls these around each iteration of a layer. */
void start_layer(int layer) { costs.layer_ticks[layer] -= ticks(); }
void stop_layer(int layer) { costs.layer_ticks[layer] += ticks(); }

static int read_row(void *context, int input, int row, void *destination) {
  (void)context;
  if (row != inputs[input].next_row++) stop("a row was asked for out of order");
  memcpy(destination, inputs[input].data + row * inputs[input].row_bytes, inputs[input].row_bytes);
  return 0;
}

static uint8_t rubbish(size_t at) { return (uint8_t)(at * 2654435761u >> 13); }

__attribute__((noinline)) static int measured_run(const struct program *program, uint8_t *arena) {
  volatile uint32_t *top;
  __asm__ volatile(READ_STACK_POINTER : "=r"(top));
  for (int depth = STACK_WORDS; depth > 0; --depth) top[-depth] = 0xA5C35A3Cu;
  const uint32_t start = ticks();
  const int status = program->input ? program->run.whole(arena, record)
                                    : program->run.by_rows(arena, read_row, NULL, record);
  costs.ticks = ticks() - start;
  int depth = STACK_WORDS;
  while (depth > 0 && top[-depth] == 0xA5C35A3Cu) --depth;
  costs.stack = 4 * (uint32_t)depth;
  return status;
}

static void run_program(const struct program *program) {
  const size_t layers = number(), size = number(), runs = number();
  const size_t input_count = number(), output_count = number();
  static size_t output_bytes[MOST_PORTS];
  uint8_t *const arena = free_memory + GUARD;
  if (layers > MOST_LAYERS || arena + size + GUARD > stack_top - 4 * STACK_WORDS - 1024)
    stop("the model does not fit the board");
  for (size_t i = 0; i < input_count; ++i) {
    inputs[i].bytes = number();
    inputs[i].row_bytes = number();
  }
  for (size_t i = 0; i < output_count; ++i) output_bytes[i] = number();
  for (size_t at = 0; at < size + 2 * GUARD; ++at) free_memory[at] = rubbish(at);
  program->reset(arena);
  for (size_t run = 0; run < runs; ++run) {
    if (number()) program->reset(arena);
    for (size_t i = 0; i < input_count; next += inputs[i++].bytes) {
      inputs[i].data = next;
      inputs[i].next_row = 0;
      if (program->input) memcpy(program->input(arena, (int)i), next, inputs[i].bytes);
    }
    memset(costs.layer_ticks, 0, 4 * layers);
    const int status = measured_run(program, arena);
    for (size_t at = 0; at < GUARD; ++at)
      if (free_memory[at] != rubbish(at) || arena[size + at] != rubbish(GUARD + size + at))
        stop("the model wrote outside its arena");
    for (size_t i = 0; i < output_count && !status; ++i)
      record(OUTPUT, i, program->output(arena, (int)i), output_bytes[i]);
    record(COSTS, 0, &costs, 12 + 4 * layers);
    record(END_OF_RUN, (size_t)status, NULL, 0);
  }
}

void start(void) {
#ifdef __ARM_FP
  *(volatile uint32_t *)0xE000ED88 |= 15u << 20; /* CPACR: switch on the FPU and Helium. */
  __asm__ volatile("dsb\nisb" ::: "memory");
#elif defined __ARM_ARCH_6M__
  *(volatile uint32_t *)0xE000ED14 |= 8; /* CCR: the board's M3 traps unaligned access, as an M0+. */
#endif
  uint32_t turns = 500000;
  const uint32_t before = ticks();
  __asm__ volatile(COUNT_DOWN : "+r"(turns) : : "cc");
  costs.ticks_of_a_million = ticks() - before;
  file = semihost(SYS_OPEN, (uintptr_t[]){(uintptr_t)"records", 5 /* "wb" */, 7});
  for (size_t index = 0, count = number(); index < count; ++index) run_program(&programs[index]);
  stop("");
}

#ifdef __riscv
__asm__(".pushsection .vectors, \"ax\"\n.option push\n.option arch, +zicsr\n"
        "la sp, stack_top\nla t0, fault\ncsrw mtvec, t0\ntail start\n.option pop\n.popsection");
#else
__asm__(".pushsection .vectors, \"a\"\n.word stack_top, start\n.rept 14\n.word fault\n.endr\n.popsection");
#endif
