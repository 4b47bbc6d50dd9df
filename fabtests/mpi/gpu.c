/* Buffers on a GPU. The driver is loaded at run time, so this builds where there is no CUDA. */
#include "check.h"

#include <dlfcn.h>
#include <stdlib.h>

/* Past the length from which a local receiver maps the sender's memory, and many staged pieces. */
enum { HUGE = 5 * MIB + 3 };
static const int sizes[] = {SMALL, MEDIUM, LARGE, HUGE};

static void *driver, *stream;

/* Calls the driver. Each argument must have the type of its parameter. */
#define CUDA(name, ...) CHECK(((int (*)())symbol(name))(__VA_ARGS__) == 0)

static void *symbol(const char *name)
{
    void *function = dlsym(driver, name);
    CHECK(function != NULL);
    return function;
}

static void open_gpu(void)
{
    void *context;
    int device;

    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL);
    CUDA("cuInit", 0u);
    CUDA("cuDeviceGet", &device, 0);
    CUDA("cuDevicePrimaryCtxRetain", &context, device);
    CUDA("cuCtxSetCurrent", context);
    CUDA("cuStreamCreate", &stream, 0u);
}

static void *gpu_allocate(size_t size)
{
    void *memory;
    if (!driver)
        open_gpu();
    CUDA("cuMemAlloc_v2", &memory, size);
    return memory;
}

static void gpu_free(void *memory)
{
    CUDA("cuMemFree_v2", memory);
}

static void *copy(void *to, const void *from, size_t size)
{
    CUDA("cuMemcpyAsync", to, from, size, stream);
    CUDA("cuStreamSynchronize", stream);
    return to;
}

/* Moves `size` bytes to the start of an allocation of `room`, and frees them on the host. */
static void *upload(void *host, size_t size, size_t room)
{
    void *memory = copy(gpu_allocate(room), host, size);
    free(host);
    return memory;
}

static void *gpu_outgoing(int size, int tag)
{
    return upload(outgoing(size, tag), size, size);
}

static void *gpu_incoming(int size)
{
    return upload(incoming(size), size + GUARD, size + GUARD);
}

/* Checks a `gpu_incoming` buffer, and frees it. */
static void finish_incoming(void *memory, int size, int source, int tag)
{
    unsigned char *host = copy(allocate(size + GUARD, 1), memory, size + GUARD);
    CHECK(holds(host, size, source, tag));
    free(host);
    gpu_free(memory);
}

static void pass_on(const void *out, void *in, int size, int tag)
{
    MPI_Status status;
    MPI_Sendrecv(out, size, MPI_BYTE, next, tag, in, size, MPI_BYTE, prev, tag, WORLD, &status);
    CHECK(describes(&status, size, prev, tag));
}

static void gpu_to_gpu(void)
{
    for (int i = 0; i < LENGTH(sizes); i++) {
        void *out = gpu_outgoing(sizes[i], i), *in = gpu_incoming(sizes[i]);
        pass_on(out, in, sizes[i], i);
        finish_incoming(in, sizes[i], prev, i);
        gpu_free(out);
    }
}

static void between_gpu_and_host(void)
{
    for (int i = 0; i < LENGTH(sizes); i++) {
        void *host_out = outgoing(sizes[i], i), *host_in = incoming(sizes[i]);
        void *out = gpu_outgoing(sizes[i], i), *in = gpu_incoming(sizes[i]);

        pass_on(host_out, in, sizes[i], i);
        finish_incoming(in, sizes[i], prev, i);
        pass_on(out, host_in, sizes[i], i);
        CHECK(holds(host_in, sizes[i], prev, i));
        gpu_free(out);
        free(host_out);
        free(host_in);
    }
}

static void unexpected_messages_are_claimed(void)
{
    for (int i = 0; i < LENGTH(sizes); i++) {
        void *out = gpu_outgoing(sizes[i], i), *in = gpu_incoming(sizes[i]);
        MPI_Request send;
        MPI_Message message;

        MPI_Issend(out, sizes[i], MPI_BYTE, next, i, WORLD, &send);
        MPI_Mprobe(prev, i, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(in, sizes[i], MPI_BYTE, &message, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        finish_incoming(in, sizes[i], prev, i);
        gpu_free(out);
    }
}

static void each_rank_broadcasts(void)
{
    for (int root = 0; root < ranks; root++) {
        void *memory = gpu_incoming(HUGE), *host = outgoing(HUGE, 0);
        if (rank == root)
            copy(memory, host, HUGE);
        MPI_Bcast(memory, HUGE, MPI_BYTE, root, WORLD);
        finish_incoming(memory, HUGE, root, 0);
        free(host);
    }
}

/* The MPI caches its registrations, so no region closes to tell weft of these frees. Together the
 * allocations are four times the GPU's memory, and a new one often has an old one's address. */
static void freed_memory_is_given_back(void)
{
    enum { ROUNDS = 32 };
    size_t available, total;
    void *in = gpu_incoming(MIB);

    CUDA("cuMemGetInfo_v2", &available, &total);
    for (int tag = 0; tag < ROUNDS; tag++) {
        void *out = upload(outgoing(MIB, tag), MIB, 4 * total / ROUNDS / ranks);
        pass_on(out, in, MIB, tag);
        gpu_free(out);
        finish_incoming(in, MIB, prev, tag);
        in = gpu_incoming(MIB);
    }
    gpu_free(in);
}

static void put_and_get(void)
{
    for (int i = 0; i < LENGTH(sizes); i++) {
        int size = sizes[i];
        void *memory = gpu_incoming(size), *out = gpu_outgoing(size, i), *back = gpu_incoming(size);
        MPI_Win window;

        MPI_Win_create(memory, size, 1, MPI_INFO_NULL, WORLD, &window);
        MPI_Win_fence(0, window);
        MPI_Put(out, size, MPI_BYTE, counted(next), 0, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        MPI_Get(back, size, MPI_BYTE, counted(next), 0, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        MPI_Win_free(&window);
        finish_incoming(memory, size, prev, i);
        finish_incoming(back, size, rank, i);
        gpu_free(out);
    }
}

const struct test_case gpu_cases[] = {
    {"GPU to GPU", gpu_to_gpu},
    {"between GPU and host", between_gpu_and_host},
    {"unexpected messages are claimed", unexpected_messages_are_claimed},
    {"each rank broadcasts", each_rank_broadcasts},
    {"freed memory is given back", freed_memory_is_given_back},
    {"put and get", put_and_get},
    {0},
};
