/* A stand-in for libcuda.so.1. It is no GPU, and proves nothing about one: it holds a caller to the driver's rules.
 *
 * - The processor cannot touch its memory. The addresses are PROT_NONE, and the bytes are mapped elsewhere.
 * - Freed addresses go to the next allocation of that size, and never to the host, so no hook on munmap sees a free.
 * - A copy runs as late as it may, when its stream is waited for. One whose memory has gone by then aborts.
 * - An allocation is a file in $CUDA_STAND_IN, on which every mapping and descriptor holds a lock. So it takes
 *   of the capacity for as long as any process has it, and no longer.
 * - Most calls need a current context, and a process cannot open its own IPC handle.
 * - Whoever pushes a context is a library, whose streams and waits must not hold up the program's.
 *
 * Unlike the driver, it starts afresh in a forked child, and it promises that a mapping outlives its exporter's cuMemFree. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cuda-types.h"

#define CAPACITY ((size_t)3 << 30)
/* A GPU's is 2 MiB. With less, short buffers span several parts too. */
#define GRANULE ((size_t)64 << 10)
#define NAME 48

enum kind { PLAIN, MANAGED, IMPORTED, VIRTUAL, PINNED };

struct mapping {
    struct mapping *next;
    enum kind kind;
    CUdeviceptr address;
    size_t len;
    char *bytes;
    unsigned long long id;
    int access;
    /* Of a virtual mapping, and else -1. A physical handle is a descriptor too. */
    int fd;
    char name[NAME];
};

struct vacancy {
    struct vacancy *next;
    CUdeviceptr address;
};

struct copy {
    struct copy *next;
    CUdeviceptr to, from;
    size_t len;
};

struct CUstream_st {
    struct copy *first, **last;
};

struct handle {
    pid_t exporter;
    char name[NAME];
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int pushed;
static __thread CUcontext current;
static __thread CUstreamCaptureMode capture_mode;
static struct {
    bool initialised, broken;
    unsigned long long serial;
    struct mapping *mappings;
    /* Freed addresses, by the power of two that their length was rounded up to. */
    struct vacancy *vacancies[64];
    long calls, opened;
    const char *failing;
    int spared;
    void (*hook)(void *), *argument;
} state;
#define CONTEXT ((CUcontext)&state)

static void die(const char *why) {
    fprintf(stderr, "CUDA stand-in: %s\n", why);
    abort();
}

static void forget(void) {
    for (struct mapping *it = state.mappings; it; it = it->next)
        if (it->fd >= 0) close(it->fd);
    memset(&state, 0, sizeof state);
    pthread_mutex_init(&mutex, NULL);
}

__attribute__((constructor)) static void loaded(void) { pthread_atfork(NULL, NULL, forget); }

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}

static CUresult enter(const char *function, bool needs_context) {
    state.calls++;
    if (!state.initialised) return CUDA_ERROR_NOT_INITIALIZED;
    if (needs_context && !pushed && !current) return CUDA_ERROR_INVALID_CONTEXT;
    if (!state.failing || strcmp(state.failing, function) || state.spared-- > 0) return CUDA_SUCCESS;
    state.failing = NULL;
    return CUDA_ERROR_UNKNOWN;
}

#define LOCK __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define ENTER(needs_context)                           \
    LOCK;                                              \
    CUresult refusal = enter(__func__, needs_context); \
    if (refusal) return refusal
#define REQUIRE(condition) \
    if (!(condition)) return CUDA_ERROR_INVALID_VALUE

/* For tests: has `function` fail once, after `spared` more calls. The string must last. */
void stand_in_fail(const char *function, int spared) {
    LOCK;
    state.failing = function;
    state.spared = spared;
}

/* For tests: runs `hook` once, when the next copies have been started and have yet to run. */
void stand_in_amid_copy(void (*hook)(void *), void *argument) {
    LOCK;
    state.hook = hook;
    state.argument = argument;
}

/* For tests: how many calls this process has made, and how many mappings of others' memory. */
long stand_in_calls(void) { return state.calls; }
long stand_in_opened(void) { return state.opened; }

/* The files. */

static int open_folder(void) {
    const char *path = getenv("CUDA_STAND_IN");
    int folder = path ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (folder < 0) die("CUDA_STAND_IN must name a folder");
    flock(folder, LOCK_EX);
    return folder;
}

/* The bytes that a file takes. One that nobody holds is removed. */
static size_t taken(int folder, const char *name) {
    struct stat file = {0};
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    if (flock(fd, LOCK_EX | LOCK_NB)) fstat(fd, &file);
    else unlinkat(folder, name, 0);
    close(fd);
    return file.st_size;
}

static size_t free_bytes(int folder) {
    size_t used = 0;
    DIR *list = fdopendir(openat(folder, ".", O_RDONLY | O_CLOEXEC));
    for (struct dirent *entry; (entry = readdir(list));)
        if (entry->d_name[0] != '.') used += taken(folder, entry->d_name);
    closedir(list);
    return used < CAPACITY ? CAPACITY - used : 0;
}

/* A descriptor of new memory, or -1. Short allocations are counted, but are too many to check. */
static int create(size_t len, char name[NAME]) {
    int folder = open_folder(), fd = -1;
    snprintf(name, NAME, "%d-%llu", getpid(), ++state.serial);
    if (len < (1 << 20) || len <= free_bytes(folder)) {
        fd = openat(folder, name, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
        if (fd < 0 || flock(fd, LOCK_SH) || ftruncate(fd, len)) die("cannot make a file");
    }
    close(folder);
    return fd;
}

/* The mappings. */

static int order(size_t len) { return 64 - __builtin_clzll((len - 1) | 1); }

static CUdeviceptr reserve(size_t len) {
    struct vacancy *it = state.vacancies[order(len)];
    if (it) {
        CUdeviceptr address = it->address;
        state.vacancies[order(len)] = it->next;
        free(it);
        return address;
    }
    void *address = mmap(NULL, 1ull << order(len), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) die("out of addresses");
    return (CUdeviceptr)address;
}

static void vacate(CUdeviceptr address, size_t len) {
    struct vacancy *it = malloc(sizeof *it);
    if (!it) die("out of memory");
    *it = (struct vacancy){state.vacancies[order(len)], address};
    state.vacancies[order(len)] = it;
}

static struct mapping *add(enum kind kind, CUdeviceptr address, size_t len, int fd) {
    struct mapping *it = malloc(sizeof *it);
    char *bytes = kind == PINNED ? (char *)address : mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (!it || bytes == MAP_FAILED || (kind != PINNED && madvise(bytes, len, MADV_DONTFORK))) die("cannot map");
    int access = kind == VIRTUAL ? 0 : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    *it = (struct mapping){state.mappings, kind, address, len, bytes, ++state.serial, access, -1, ""};
    return state.mappings = it;
}

static struct mapping *find(CUdeviceptr address) {
    struct mapping *it = state.mappings;
    while (it && address - it->address >= it->len) it = it->next;
    return it;
}

static CUresult drop(CUdeviceptr address, enum kind kind, enum kind other) {
    struct mapping *it = find(address), **link = &state.mappings;
    if (!it || it->address != address || (it->kind != kind && it->kind != other)) die("no such memory to release");
    while (*link != it) link = &(*link)->next;
    *link = it->next;
    if (kind != PINNED) munmap(it->bytes, it->len);
    if (kind == VIRTUAL) close(it->fd);
    else if (kind != PINNED) vacate(address, it->len);
    if (it->name[0]) {
        int folder = open_folder();
        taken(folder, it->name);
        close(folder);
    }
    free(it);
    return CUDA_SUCCESS;
}

/* Where the processor finds the byte at `address`. It shortens `len` to what is contiguous there. */
static char *reach(CUdeviceptr address, size_t *len, int access) {
    struct mapping *it = find(address);
    if (!it) return (char *)address;
    if ((it->access & access) != access) die("a copy has no right to its memory");
    size_t offset = address - it->address;
    if (*len > it->len - offset && it->kind != VIRTUAL) die("a copy runs past its allocation");
    if (*len > it->len - offset) *len = it->len - offset;
    return it->bytes + offset;
}

/* The driver: devices and contexts. */

CUresult cuInit(unsigned flags) {
    LOCK;
    state.calls++;
    state.initialised = true;
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "an error of the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = 12000;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(false);
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(false);
    REQUIRE(ordinal == 0);
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice device) {
    ENTER(false);
    REQUIRE(device == 0);
    snprintf(name, len, "a stand-in, which is no GPU");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER(false);
    REQUIRE(device == 0);
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(false);
    REQUIRE(device == 0);
    *context = CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER(false);
    REQUIRE(device == 0);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER(false);
    REQUIRE(context == CONTEXT);
    *id = getpid();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER(false);
    REQUIRE(context == CONTEXT);
    if (++pushed > 8) die("contexts are pushed and not popped");
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER(true);
    REQUIRE(pushed);
    if (capture_mode) die("the thread is left in another capture mode");
    pushed--;
    *context = CONTEXT;
    return CUDA_SUCCESS;
}

/* Copies. */

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(true);
    REQUIRE((!pushed || flags == CU_STREAM_NON_BLOCKING) && (*stream = calloc(1, sizeof **stream)));
    (*stream)->last = &(*stream)->first;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    ENTER(true);
    if (stream->first) die("a copy was never waited for");
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) {
    ENTER(true);
    struct copy *copy = malloc(sizeof *copy);
    REQUIRE(copy);
    *copy = (struct copy){NULL, to, from, len};
    *stream->last = copy;
    stream->last = &copy->next;
    return CUDA_SUCCESS;
}

/* A failure here is the context's for good, as a GPU's is. */
CUresult cuStreamSynchronize(CUstream stream) {
    LOCK;
    state.broken |= enter(__func__, true) != CUDA_SUCCESS;
    if (pushed && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) die("this wait would spoil another thread's graph");
    if (state.hook) state.hook(state.argument);
    state.hook = NULL;
    for (struct copy *copy; (copy = stream->first); free(copy)) {
        for (size_t done = 0, len; !state.broken && (len = copy->len - done); done += len) {
            char *to = reach(copy->to + done, &len, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
            char *from = reach(copy->from + done, &len, CU_MEM_ACCESS_FLAGS_PROT_READ);
            memcpy(to, from, len);
        }
        stream->first = copy->next;
    }
    stream->last = &stream->first;
    return state.broken ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *start, size_t len, unsigned flags) {
    ENTER(true);
    REQUIRE(flags <= 3 && !find((CUdeviceptr)start) && !find((CUdeviceptr)start + len - 1));
    add(PINNED, (CUdeviceptr)start, len, -1);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    ENTER(true);
    return drop((CUdeviceptr)start, PINNED, PINNED);
}

#include "plain.c"
#include "virtual.c"

#include "open-mpi.c"
