/* The stand-in's memory from cuMemAlloc, its IPC handles, and what it says of any address. */

static CUresult allocate(CUdeviceptr *address, size_t len, enum kind kind) {
    char name[NAME];
    REQUIRE(len);
    int fd = create(len, name);
    if (fd < 0) return CUDA_ERROR_OUT_OF_MEMORY;
    strcpy(add(kind, *address = reserve(len), len, fd)->name, name);
    close(fd);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t len) {
    ENTER(true);
    return allocate(address, len, PLAIN);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t len, unsigned flags) {
    ENTER(true);
    REQUIRE(flags == 1);
    return allocate(address, len, MANAGED);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER(true);
    return drop(address, PLAIN, MANAGED);
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
    ENTER(true);
    int folder = open_folder();
    *free = free_bytes(folder);
    *total = CAPACITY;
    close(folder);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *len, CUdeviceptr address) {
    ENTER(true);
    struct mapping *it = find(address);
    REQUIRE(it);
    *start = it->address;
    *len = it->len;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *wanted, void **values, CUdeviceptr address) {
    ENTER(false);
    struct mapping *it = find(address);
    int kind = it ? (int)it->kind : -1;
    for (unsigned n = 0; n < count; n++) {
        void *value = values[n];
        switch (wanted[n]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)value = it && kind != VIRTUAL ? CONTEXT : NULL; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(unsigned *)value = !it ? 0 : kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
            break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)value = it ? it->id : 0; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)value = kind == MANAGED; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = it ? 0 : -2; break;
        case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: *(bool *)value = kind == PLAIN; break;
        case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
            *(unsigned long long *)value = kind == VIRTUAL ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0;
            break;
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(void **)value = NULL; break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(false);
    REQUIRE(value && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && find(address));
    return find(address)->kind == VIRTUAL ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address) {
    ENTER(true);
    struct mapping *it = find(address);
    REQUIRE(it && it->kind == PLAIN && it->address == address);
    struct handle handle = {getpid(), ""};
    strcpy(handle.name, it->name);
    memcpy(out, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle in, unsigned flags) {
    ENTER(true);
    struct handle handle;
    struct stat file;
    memcpy(&handle, &in, sizeof handle);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (handle.exporter == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    int folder = open_folder();
    int fd = taken(folder, handle.name) ? openat(folder, handle.name, O_RDWR | O_CLOEXEC) : -1;
    bool held = fd >= 0 && !flock(fd, LOCK_SH) && !fstat(fd, &file);
    close(folder);
    REQUIRE(held);
    strcpy(add(IMPORTED, *address = reserve(file.st_size), file.st_size, fd)->name, handle.name);
    close(fd);
    state.opened++;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(true);
    return drop(address, IMPORTED, IMPORTED);
}
