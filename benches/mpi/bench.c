/*
 * Times patterns of MPI calls, and prints the seconds that an iteration of each took. weft-bench
 * builds and runs it, on an even number of ranks.
 *
 * usage: bench SECONDS [PATTERN BYTES]...
 *
 * Real programs write what they send and read what arrives, which moves those bytes between caches.
 * All patterns do that, but for pingpong, window and incast, which are the usual microbenchmarks.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD

enum { WINDOW = 64, NEIGHBOURS = 6, CACHE_LINE = 64, PAGE = 4096 };
enum { DATA, REPLY };

/* Even ranks are paired with the next. */
static int rank, ranks, partner, size;
static char *outgoing, *incoming;

/* MPI_Wtime may not be called after MPI_Finalize. */
static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static _Noreturn void fail(const char *reason)
{
    fprintf(stderr, "bench: %s\n", reason);
    MPI_Abort(WORLD, EXIT_FAILURE);
    abort();
}

/* Room for a message to each rank or neighbour, with every page touched. */
static void *buffer(void)
{
    size_t bytes = ((size_t)size * (size_t)(ranks + NEIGHBOURS) / PAGE + 1) * PAGE;
    void *memory = aligned_alloc(PAGE, bytes);
    if (!memory)
        fail("out of memory");
    return memset(memory, 0, bytes);
}

/* Zeros, so that a reduction meets no denormal numbers. */
static void write_bytes(char *start, int bytes)
{
    memset(start, 0, (size_t)bytes);
}

static void read_bytes(const volatile char *start, int bytes)
{
    for (int offset = 0; offset < bytes; offset += CACHE_LINE)
        (void)start[offset];
}

/* A round trip, with this many bytes of each message written and read. */
static void round_trip(int touched)
{
    for (int sender = 0; sender < 2; sender++) {
        if (rank % 2 == sender) {
            write_bytes(outgoing, touched);
            MPI_Send(outgoing, size, MPI_BYTE, partner, DATA, WORLD);
        } else {
            MPI_Recv(incoming, size, MPI_BYTE, partner, DATA, WORLD, MPI_STATUS_IGNORE);
            read_bytes(incoming, touched);
        }
    }
}

static void pingpong(void)
{
    round_trip(0);
}

static void pingpong_fresh(void)
{
    round_trip(size);
}

static void window(void)
{
    MPI_Request requests[WINDOW];
    int sends = rank % 2 == 0;

    for (int i = 0; i < WINDOW; i++) {
        if (sends)
            MPI_Isend(outgoing, size, MPI_BYTE, partner, DATA, WORLD, &requests[i]);
        else
            MPI_Irecv(incoming, size, MPI_BYTE, partner, DATA, WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (sends)
        MPI_Recv(NULL, 0, MPI_BYTE, partner, REPLY, WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(NULL, 0, MPI_BYTE, partner, REPLY, WORLD);
}

/* The rank across one face of a periodic grid, whose three axes have strides of 1, 2 and 4. */
static int neighbour(int face)
{
    int stride = (1 << face / 2) % ranks;
    return (rank + (face % 2 ? ranks - stride : stride)) % ranks;
}

/* What is sent through a face arrives through the opposite one. The tag names the sender's. */
static void halo(void)
{
    MPI_Request requests[2 * NEIGHBOURS], *next = requests;

    for (int face = 0; face < NEIGHBOURS; face++)
        MPI_Irecv(incoming + face * size, size, MPI_BYTE, neighbour(face ^ 1), face, WORLD, next++);
    for (int face = 0; face < NEIGHBOURS; face++) {
        write_bytes(outgoing + face * size, size);
        MPI_Isend(outgoing + face * size, size, MPI_BYTE, neighbour(face), face, WORLD, next++);
    }
    MPI_Waitall(2 * NEIGHBOURS, requests, MPI_STATUSES_IGNORE);
    read_bytes(incoming, NEIGHBOURS * size);
}

static void barrier(void)
{
    MPI_Barrier(WORLD);
}

/* Rank 0 takes a window from every other rank, one receive at a time, so most are unexpected. */
static void incast(void)
{
    int messages = rank == 0 ? WINDOW * (ranks - 1) : WINDOW;

    for (int i = 0; i < messages; i++) {
        if (rank == 0)
            MPI_Recv(incoming, size, MPI_BYTE, MPI_ANY_SOURCE, DATA, WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(outgoing, size, MPI_BYTE, 0, DATA, WORLD);
    }
    barrier();
}

static void allreduce(void)
{
    write_bytes(outgoing, size);
    MPI_Allreduce(outgoing, incoming, size / (int)sizeof(double), MPI_DOUBLE, MPI_SUM, WORLD);
    read_bytes(incoming, size);
}

static void alltoall(void)
{
    write_bytes(outgoing, ranks * size);
    MPI_Alltoall(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, WORLD);
    read_bytes(incoming, ranks * size);
}

/* The barrier keeps the root from running ahead. */
static void bcast(void)
{
    write_bytes(incoming, rank == 0 ? size : 0);
    MPI_Bcast(incoming, size, MPI_BYTE, 0, WORLD);
    read_bytes(incoming, size);
    barrier();
}

/* The slowest rank's seconds, on every rank. */
static double repeat(void (*pattern)(void), long count)
{
    MPI_Barrier(WORLD);
    double start = now();
    for (long i = 0; i < count; i++)
        pattern();
    double seconds = now() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

/* Shorter runs warm up, and find the count that fills `length` seconds. */
static double time_iteration(void (*pattern)(void), double length)
{
    long count = 1;
    double seconds;

    repeat(pattern, 1);
    while ((seconds = repeat(pattern, count)) < length / 8 || count < 4)
        count *= 4;
    count = (long)((double)count * length / seconds) + 1;
    return repeat(pattern, count) / (double)count;
}

/* Every rank has first spoken to every other, which a collective does not ensure. */
static double time_finalize(void)
{
    for (int step = 1; step < ranks; step++)
        MPI_Sendrecv(outgoing, size, MPI_BYTE, (rank + step) % ranks, 0, incoming, size, MPI_BYTE,
                     (rank + ranks - step) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    double start = now();
    MPI_Finalize();
    return now() - start;
}

static double measure(const char *name, double length)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } patterns[] = {
        {"pingpong", pingpong},   {"pingpong-fresh", pingpong_fresh},
        {"window", window},       {"halo", halo},
        {"incast", incast},       {"barrier", barrier},
        {"allreduce", allreduce}, {"alltoall", alltoall},
        {"bcast", bcast},
    };

    if (strcmp(name, "finalize") == 0)
        return time_finalize();
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++) {
        if (strcmp(name, patterns[i].name) == 0)
            return time_iteration(patterns[i].run, length);
    }
    fail("unknown pattern");
}

int main(int argc, char **argv)
{
    int finalized;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    partner = rank ^ 1;
    if (argc % 2 || ranks % 2)
        fail("usage: bench SECONDS [PATTERN BYTES]..., on an even number of ranks");

    for (int i = 2; i < argc; i += 2) {
        size = atoi(argv[i + 1]);
        outgoing = buffer();
        incoming = buffer();
        double seconds = measure(argv[i], atof(argv[1]));
        if (rank == 0)
            printf("seconds %.6e\n", seconds);
        free(outgoing);
        free(incoming);
    }
    MPI_Finalized(&finalized);
    return finalized ? EXIT_SUCCESS : MPI_Finalize();
}
