// Entries of the driver that TVM and NVRTC look for and can do without.
#define NOT_SUPPORTED(name) int name() { return 801; }
NOT_SUPPORTED(cuFuncSetAttribute)
NOT_SUPPORTED(cuGetErrorName)
NOT_SUPPORTED(cuGetExportTable)
NOT_SUPPORTED(cuLaunchKernel)
NOT_SUPPORTED(cuModuleGetFunction)
NOT_SUPPORTED(cuModuleLoadData)
NOT_SUPPORTED(cuModuleUnload)
NOT_SUPPORTED(cuTensorMapEncodeTiled)
