// A libcuda for Triton's own launcher. It runs nothing, and prints the launches of `kernel` in on_a_driver.py.
#include <cuda.h>
#include <stdio.h>

#define SUCCEEDS(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }
#define GIVES(value, name, ...) \
  CUresult name(__VA_ARGS__) { return *out = value, CUDA_SUCCESS; }

GIVES((CUcontext)1, cuCtxGetCurrent, CUcontext* out)
GIVES(0, cuCtxGetDevice, CUdevice* out)
GIVES(13000, cuDriverGetVersion, int* out)
GIVES(100000, cuDeviceGetAttribute, int* out, CUdevice_attribute attribute, CUdevice device)
GIVES(1024, cuFuncGetAttribute, int* out, CUfunction_attribute attribute, CUfunction function)
GIVES((CUmodule)1, cuModuleLoadData, CUmodule* out, const void* image)
GIVES((CUfunction)1, cuModuleGetFunction, CUfunction* out, CUmodule module, const char* name)
GIVES(0, cuDeviceGet, CUdevice* out, int ordinal)
GIVES((CUcontext)1, cuDevicePrimaryCtxRetain, CUcontext* out, CUdevice device)
GIVES(0, cuCtxGetLimit, size_t* out, CUlimit limit)
GIVES(CU_STREAM_CAPTURE_STATUS_NONE, cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus* out)
GIVES("failed", cuGetErrorString, CUresult error, const char** out)
SUCCEEDS(cuCtxSetCurrent, CUcontext context)
SUCCEEDS(cuCtxSetLimit, CUlimit limit, size_t value)
SUCCEEDS(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
SUCCEEDS(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
SUCCEEDS(cuModuleUnload, CUmodule module)

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return *(CUdeviceptr*)out = pointer, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** args, void** extra) {
  printf("launch %u %u %u, %u threads, stream %lld: %lld %d %g\n", config->gridDimX, config->gridDimY,
         config->gridDimZ, config->blockDimX, (long long)config->hStream, *(long long*)args[0],
         *(int*)args[1], *(float*)args[2]);
  return fflush(stdout), CUDA_SUCCESS;
}
