// What depthwise.cu needs of CUDA, on the host. A block's threads are coroutines that yield at each barrier.
#include <immintrin.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static

static struct {
  unsigned x;
} threadIdx, blockIdx;
static ucontext_t scheduler, threads[256];

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

#include "depthwise/depthwise.cu"

float gpu::widen(unsigned word, int half, gpu::f16) { return _cvtsh_ss(word >> 16 * half); }
unsigned gpu::narrow(float low, float high, gpu::f16) {
  return _cvtss_sh(low, 0) | unsigned(_cvtss_sh(high, 0)) << 16;
}

static void (*kernel)(gpu::Call);
static const gpu::Call* argument;
static unsigned running;

static void run_thread() {
  kernel(*argument);
  --running;
}

extern "C" __attribute__((visibility("default"))) void launch(void (*function)(gpu::Call),
                                                              const gpu::Call* call, unsigned blocks,
                                                              unsigned size) {
  static char stacks[256][1 << 16];
  kernel = function, argument = call;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned i = 0; i < size; ++i) {
      getcontext(&threads[i]);
      threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
      threads[i].uc_link = &scheduler;
      makecontext(&threads[i], run_thread, 0);
    }
    for (running = size; running;) {
      for (threadIdx.x = 0; threadIdx.x < size; ++threadIdx.x) swapcontext(&scheduler, &threads[threadIdx.x]);
      if (running && running != size) __builtin_trap();  // some threads missed a barrier
    }
  }
}
