// As much of libcuda.so.1 as a launch needs. It runs nothing, and prints what it was asked to start.
#include <stdio.h>
#include <string.h>

// GPU n has the primary context PRIMARY + n, and the green context GREEN + n.
enum { INVALID_CONTEXT = 201, PRIMARY = 100, GREEN = 200 };
static __thread long stack[8], depth;

static int succeed(void) { return 0; }
static int device(int* found, int ordinal) { return *found = ordinal, 0; }
static int retain(long* context, int gpu) { return *context = PRIMARY + gpu, 0; }
static int current(long* context) { return *context = stack[depth], 0; }
static int current_device(int* gpu) { return *gpu = stack[depth] % 100, stack[depth] ? 0 : INVALID_CONTEXT; }
static int push(long context) { return stack[++depth] = context, 0; }
static int set(long context) { return stack[depth] = context, 0; }
static int pop(long* context) { return *context = stack[depth--], 0; }
static int load(long* handle) { return *handle = 1, 0; }

// The first parameter of the kernel is an int, whichever way it is passed.
static int launch(long kernel, int x, int y, int z, int tx, int ty, int tz, int shared, long stream, int** p, void** extra) {
  if (!stack[depth]) return INVALID_CONTEXT;
  printf("context %ld stream %ld blocks %d threads %d shared %d value %d bytes %ld\n", stack[depth], stream, x * y * z,
         tx * ty * tz, shared, p ? *p[0] : *(int*)extra[1], p ? 0 : *(long*)extra[3]);
  return fflush(stdout);
}

int cuGetProcAddress_v2(const char* name, void** function) {
  const struct { const char* name; void* function; } table[] = {
      {"cuInit", succeed},          {"cuDeviceGet", device},      {"cuDevicePrimaryCtxRetain", retain},
      {"cuCtxGetCurrent", current}, {"cuCtxPushCurrent", push},   {"cuCtxPopCurrent", pop},
      {"cuLibraryLoadData", load},  {"cuLibraryGetKernel", load}, {"cuKernelSetAttribute", succeed},
      {"cuLaunchKernel", launch},   {"cuCtxGetDevice", current_device}, {"cuCtxSetCurrent", set},
  };
  *function = NULL;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++)
    if (!strcmp(name, table[i].name)) *function = table[i].function;
  return 0;
}
