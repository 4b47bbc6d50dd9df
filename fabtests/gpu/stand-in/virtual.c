/* The stand-in's memory from cuMemCreate. A physical handle is a descriptor of the allocation's file. */

static int duplicate(int fd) { return fcntl(fd, F_DUPFD_CLOEXEC, 3); }

CUresult cuMemGetAllocationGranularity(size_t *unit, const CUmemAllocationProp *wanted,
                                       CUmemAllocationGranularity_flags option) {
    ENTER(false);
    REQUIRE(wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED && option <= 1);
    *unit = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t len, const CUmemAllocationProp *wanted,
                     unsigned long long flags) {
    ENTER(false);
    REQUIRE(len && len % GRANULE == 0 && !flags && wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    REQUIRE(wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    int fd = create(len, (char[NAME]){0});
    *handle = fd;
    return fd < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER(false);
    struct mapping *it = find((CUdeviceptr)address);
    REQUIRE(it && it->kind == VIRTUAL);
    *handle = duplicate(it->fd);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(false);
    if (close(handle)) die("no such handle to release");
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
    ENTER(false);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags && (*(int *)fd = duplicate(handle)) >= 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type) {
    ENTER(false);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && (int)(*handle = duplicate((long)fd)) >= 0);
    state.opened++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t len, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER(false);
    REQUIRE(len && len % GRANULE == 0 && !alignment && !hint && !flags);
    *address = reserve(len);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t len) {
    ENTER(false);
    if (find(address)) die("addresses are freed while they are mapped");
    vacate(address, len);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t len, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER(false);
    struct stat file;
    REQUIRE(!offset && !flags && !find(address) && !fstat(handle, &file) && S_ISREG(file.st_mode));
    REQUIRE(len == (size_t)file.st_size);
    add(VIRTUAL, address, len, handle)->fd = duplicate(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t len, const CUmemAccessDesc *access, size_t count) {
    ENTER(false);
    struct mapping *it = find(address);
    REQUIRE(it && it->kind == VIRTUAL && it->address == address && it->len == len && count == 1);
    REQUIRE(access->location.type == CU_MEM_LOCATION_TYPE_DEVICE && access->location.id == 0);
    it->access = access->flags;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t len) {
    ENTER(false);
    if (!find(address) || find(address)->len != len) die("only a whole mapping can be unmapped");
    return drop(address, VIRTUAL, VIRTUAL);
}
