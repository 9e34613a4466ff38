// As much of libcuda.so.1 as a launch needs. It runs nothing, and prints what it was asked to start.
#include <stdio.h>
#include <string.h>

enum { INVALID_CONTEXT = 201, CONTEXTS = 100 };  // Card n has the context CONTEXTS + n.
static __thread long stack[8], depth;

static int succeed(void) { return 0; }
static int device(int* found, int ordinal) { return *found = ordinal, 0; }
static int retain(long* context, int card) { return *context = CONTEXTS + card, 0; }
static int current(long* context) { return *context = stack[depth], 0; }
static int push(long context) { return stack[++depth] = context, 0; }
static int pop(long* context) { return *context = stack[depth--], 0; }
static int load(long* handle) { return *handle = stack[depth], stack[depth] ? 0 : INVALID_CONTEXT; }

static int launch(long function, int x, int y, int z, int across, int down, int deep, int shared, long stream, int** p) {
  if (function != stack[depth]) return INVALID_CONTEXT;
  printf("card %ld stream %ld blocks %d threads %d shared %d value %d\n", function - CONTEXTS, stream, x * y * z,
         across * down * deep, shared, *p[0]);
  return fflush(stdout);
}

int cuGetProcAddress_v2(const char* name, void** function) {
  const struct { const char* name; void* function; } table[] = {
      {"cuInit", succeed},          {"cuDeviceGet", device},       {"cuDevicePrimaryCtxRetain", retain},
      {"cuCtxGetCurrent", current}, {"cuCtxPushCurrent", push},    {"cuCtxPopCurrent", pop},
      {"cuModuleLoadData", load},   {"cuModuleGetFunction", load}, {"cuFuncSetAttribute", succeed},
      {"cuLaunchKernel", launch},
  };
  *function = NULL;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++)
    if (!strcmp(name, table[i].name)) *function = table[i].function;
  return 0;
}
