/* The rest of what Open MPI calls. Like a program, it sets the thread's context, where weft pushes one. */

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(false);
    REQUIRE(!pushed && (!context || context == CONTEXT));
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(false);
    *context = pushed ? CONTEXT : current;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER(true);
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute wanted, CUdeviceptr address) {
    CUdeviceptr start;
    size_t len;
    CUresult unknown = cuMemGetAddressRange_v2(&start, &len, address);
    return unknown ? unknown : cuPointerGetAttributes(1, &wanted, &value, address);
}

/* It does not load without these, but does without what they are for. */
#define UNSUPPORTED(name) \
    CUresult name(void) { return CUDA_ERROR_NOT_SUPPORTED; }

UNSUPPORTED(cuDeviceCanAccessPeer)
UNSUPPORTED(cuDeviceGetAttribute)
UNSUPPORTED(cuDeviceGetPCIBusId)
UNSUPPORTED(cuEventCreate)
UNSUPPORTED(cuEventDestroy_v2)
UNSUPPORTED(cuEventQuery)
UNSUPPORTED(cuEventRecord)
UNSUPPORTED(cuMemGetAccess)
UNSUPPORTED(cuMemGetAllocationPropertiesFromHandle)
UNSUPPORTED(cuMemPoolGetAccess)
