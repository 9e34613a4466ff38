// As much of libcuda.so.1 as a launch needs. It runs nothing, and prints what it was asked to start.
#include <stdio.h>
#include <string.h>

// GPU n has the primary context PRIMARY + n, and the green context GREEN + n.
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, PRIMARY = 100, GREEN = 200 };
static __thread long stack[8], depth;

static int succeed(void) { return 0; }
static int device(int* found, int ordinal) { return *found = ordinal, 0; }
static int retain(long* context, int gpu) { return *context = PRIMARY + gpu, 0; }
int cuCtxGetCurrent(long* context) { return *context = stack[depth], 0; }
static int current_device(int* gpu) { return *gpu = stack[depth] % 100, stack[depth] ? 0 : INVALID_CONTEXT; }
static int push(long context) { return stack[++depth] = context, 0; }
static int set(long context) { return stack[depth] = context, 0; }
static int pop(long* context) { return *context = stack[depth--], 0; }
static int load(long* handle) { return *handle = 1, 0; }

struct Shape { unsigned x, y, z, tx, ty, tz, shared; long stream; };

// The first parameter of the kernel is an int, whichever way it is passed.
int cuLaunchKernelEx(const struct Shape* s, long kernel, int** p, void** extra) {
  if (!stack[depth]) return INVALID_CONTEXT;
  if (s->tx > 1024) return INVALID_VALUE;
  printf("context %ld stream %ld blocks %d threads %d shared %d value %d bytes %ld\n", stack[depth], s->stream,
         s->x * s->y * s->z, s->tx * s->ty * s->tz, s->shared, p ? *p[0] : *(int*)extra[1], p ? 0 : *(long*)extra[3]);
  return fflush(stdout);
}

int cuGetProcAddress_v2(const char* name, void** function) {
  const struct { const char* name; void* function; } table[] = {
      {"cuInit", succeed},          {"cuDeviceGet", device},      {"cuDevicePrimaryCtxRetain", retain},
      {"cuCtxPushCurrent", push},   {"cuCtxPopCurrent", pop},
      {"cuLibraryLoadData", load},  {"cuLibraryGetKernel", load}, {"cuKernelSetAttribute", succeed},
      {"cuCtxSetCurrent", set},     {"cuCtxGetDevice", current_device},
  };
  *function = NULL;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++)
    if (!strcmp(name, table[i].name)) *function = table[i].function;
  return 0;
}
