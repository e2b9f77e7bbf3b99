// The driver's functions that the real cuDNN looks up before it offers an engine that it compiles.
// It loads the kernels of an execution plan, and never launches them, so the rest only have to
// exist. They take any arguments, which is why this file does not include cuda.h.

namespace {

constexpr int kSuccess = 0;
constexpr int kNotSupported = 801;

// What every handle of a library or a kernel points to.
int loaded = 0;

}  // namespace

extern "C" {

int cuLibraryLoadData(void** library) {
  *library = &loaded;
  return kSuccess;
}

int cuLibraryGetKernel(void** kernel) {
  *kernel = &loaded;
  return kSuccess;
}

int cuLibraryUnload() { return kSuccess; }

#define NOT_SUPPORTED(name) \
  int name() { return kNotSupported; }

NOT_SUPPORTED(cuCtxGetCurrent)
NOT_SUPPORTED(cuCtxGetDevice)
NOT_SUPPORTED(cuCtxGetLimit)
NOT_SUPPORTED(cuCtxPopCurrent)
NOT_SUPPORTED(cuCtxPushCurrent)
NOT_SUPPORTED(cuDevicePrimaryCtxRelease)
NOT_SUPPORTED(cuDevicePrimaryCtxReset)
NOT_SUPPORTED(cuDevicePrimaryCtxRetain)
NOT_SUPPORTED(cuFuncGetAttribute)
NOT_SUPPORTED(cuFuncSetAttribute)
NOT_SUPPORTED(cuGetErrorName)
NOT_SUPPORTED(cuKernelGetAttribute)
NOT_SUPPORTED(cuKernelSetAttribute)
NOT_SUPPORTED(cuLaunchCooperativeKernel)
NOT_SUPPORTED(cuLaunchKernel)
NOT_SUPPORTED(cuLaunchKernelEx)
NOT_SUPPORTED(cuLibraryLoadFromFile)
NOT_SUPPORTED(cuLinkAddData)
NOT_SUPPORTED(cuLinkAddData_v2)
NOT_SUPPORTED(cuLinkAddFile_v2)
NOT_SUPPORTED(cuLinkComplete)
NOT_SUPPORTED(cuLinkCreate)
NOT_SUPPORTED(cuLinkCreate_v2)
NOT_SUPPORTED(cuLinkDestroy)
NOT_SUPPORTED(cuMemcpyDtoH_v2)
NOT_SUPPORTED(cuModuleGetFunction)
NOT_SUPPORTED(cuModuleGetGlobal_v2)
NOT_SUPPORTED(cuModuleLoadData)
NOT_SUPPORTED(cuModuleLoadDataEx)
NOT_SUPPORTED(cuModuleLoadFatBinary)
NOT_SUPPORTED(cuModuleUnload)
NOT_SUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
NOT_SUPPORTED(cuOccupancyMaxPotentialClusterSize)
NOT_SUPPORTED(cuStreamGetCtx)
NOT_SUPPORTED(cuStreamSynchronize)
NOT_SUPPORTED(cuTensorMapEncodeTiled)

}  // extern "C"
