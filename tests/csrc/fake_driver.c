// A libcuda that runs nothing. It checks that a context is current, and prints the launches that it is given.
#include <stdio.h>
#include <string.h>

static __thread void* current;
static int context, module, function;
enum { INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

static int init(unsigned flags) { return 0; }
static int version(int* out) { return *out = 13000, 0; }
static int get_device(int* device, int ordinal) { return *device = ordinal, 0; }
static int retain(void** out, int device) { return *out = &context, 0; }
static int push(void* pushed) {
  return pushed == &context && !current ? (current = pushed, 0) : INVALID_CONTEXT;
}
static int pop(void** out) { return current ? (*out = current, current = 0, 0) : INVALID_CONTEXT; }

static int load(void** out, const void* image) {
  if (!current) return INVALID_CONTEXT;
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : (*out = &module, 0);
}

static int get_function(void** out, void* from, const char* name) {
  printf("function %s\n", name);
  return from == &module ? (*out = &function, 0) : NOT_FOUND;
}

static int launch(void* kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                  unsigned shared, void* stream, void** arguments, void** extra) {
  if (!current || kernel != &function || extra) return INVALID_CONTEXT;
  const long long* argument = arguments[0];
  printf("launch %u %u %u, %u %u %u, shared %u, stream %lld, argument %lld %lld\n", gx, gy, gz, bx, by, bz,
         shared, (long long)stream, argument[0], argument[1]);
  return 0;
}

int cuGetProcAddress_v2(const char* name, void** out, int cuda_version, unsigned long long flags,
                        int* status) {
  const struct {
    const char* name;
    void* function;
  } table[] = {
      {"cuInit", init},
      {"cuDriverGetVersion", version},
      {"cuDeviceGet", get_device},
      {"cuDevicePrimaryCtxRetain", retain},
      {"cuCtxPushCurrent", push},
      {"cuCtxPopCurrent", pop},
      {"cuModuleLoadData", load},
      {"cuModuleGetFunction", get_function},
      {"cuLaunchKernel", launch},
  };
  *out = 0;
  for (unsigned i = 0; i < sizeof table / sizeof *table; ++i)
    if (!strcmp(name, table[i].name)) *out = table[i].function;
  if (status) *status = !*out;
  return 0;
}
