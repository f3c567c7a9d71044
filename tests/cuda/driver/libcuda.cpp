// A stand-in for NVIDIA's driver: as much of it as CuPy needs to load and launch a kernel.
// Python sets the two hooks. Without `on_launch`, a launch does nothing but count.

#include <cxxabi.h>
#include <stdlib.h>
#include <string.h>

extern "C" {

constexpr int SUCCESS = 0, INVALID_VALUE = 1, INVALID_IMAGE = 200, N_DEVICES = 2;

long (*on_function)(const char* declaration, int device);
int (*on_launch)(long function, int device, const unsigned* shape, long stream, void** parameters);
int current_device;
long n_launches;

int cuModuleLoadData(long* module, const char* image) {
  *module = current_device + 1;  // a module belongs to the device that was current
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}

int cuModuleGetFunction(long* function, long module, const char* symbol) {
  char* const declaration = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  *function = on_function(declaration ? declaration : symbol, module - 1);
  free(declaration);
  return *function ? SUCCESS : INVALID_VALUE;
}

int cuLaunchKernel(long function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   long stream, void** parameters, void** extra) {
  if (extra || grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1) return INVALID_VALUE;
  const unsigned shape[] = {grid_x, block_x, shared_bytes};
  ++n_launches;
  return on_launch ? on_launch(function, current_device, shape, stream, parameters) : SUCCESS;
}

int cuModuleUnload(long) { return SUCCESS; }
int cuFuncSetAttribute(long, int, int) { return SUCCESS; }
int cuGetErrorName(int, const char** text) { return *text = "CUDA_ERROR_STAND_IN", SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the stand-in", SUCCESS; }

// CuPy links CUDA's runtime statically. These replace its Cython wrappers of that, by name.
extern char _Py_NoneStruct;
void Py_IncRef(void*);

void* _ensure_context() { return Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct; }
void* setDevice(int device, int) { return current_device = device, _ensure_context(); }
int getDevice(int) { return current_device; }
int getDeviceCount(int) { return N_DEVICES; }
int deviceGetAttribute(int attribute, int, int) {
  constexpr int COMPUTE_CAPABILITY_MAJOR = 75;
  return attribute == COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
}
}
