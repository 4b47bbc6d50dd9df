/*
 * Times one MPI operation, and prints the seconds that an iteration took. weft-bench builds and
 * runs it.
 *
 * usage: bench pingpong|stream|alltoall|allreduce|finalize BYTES WINDOW SECONDS
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD

enum { MAX_WINDOW = 64, PAGE = 4096 };

static int rank, ranks, size, window;
static void *outgoing, *incoming;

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

/* Room for a message to each rank, with every page touched. */
static void *buffer(void)
{
    size_t bytes = ((size_t)size * (size_t)ranks / PAGE + 1) * PAGE;
    void *memory = aligned_alloc(PAGE, bytes);
    if (!memory)
        fail("out of memory");
    return memset(memory, 1, bytes);
}

static void pingpong(void)
{
    if (rank == 0)
        MPI_Send(outgoing, size, MPI_BYTE, 1, 0, WORLD);
    MPI_Recv(incoming, size, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(outgoing, size, MPI_BYTE, 0, 0, WORLD);
}

static void stream(void)
{
    MPI_Request requests[MAX_WINDOW];

    for (int i = 0; i < window; i++) {
        if (rank == 0)
            MPI_Isend(outgoing, size, MPI_BYTE, 1, 0, WORLD, &requests[i]);
        else
            MPI_Irecv(incoming, size, MPI_BYTE, 0, 0, WORLD, &requests[i]);
    }
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(NULL, 0, MPI_BYTE, 0, 1, WORLD);
}

static void alltoall(void)
{
    MPI_Alltoall(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, WORLD);
}

static void allreduce(void)
{
    MPI_Allreduce(outgoing, incoming, size / (int)sizeof(double), MPI_DOUBLE, MPI_SUM, WORLD);
}

/* The slowest rank's seconds, on every rank. */
static double repeat(void (*operation)(void), long count)
{
    MPI_Barrier(WORLD);
    double start = now();
    for (long i = 0; i < count; i++)
        operation();
    double seconds = now() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

/* Shorter runs warm up, and find the count that fills the turn. */
static double time_iteration(void (*operation)(void), double turn)
{
    long count = 1;
    double seconds;

    repeat(operation, 1);
    while ((seconds = repeat(operation, count)) < turn / 8 || count < 16)
        count *= 4;
    count = (long)((double)count * turn / seconds) + 1;
    return repeat(operation, count) / (double)count;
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

static double measure(const char *name, double turn)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } operations[] = {
        {"pingpong", pingpong},
        {"stream", stream},
        {"alltoall", alltoall},
        {"allreduce", allreduce},
    };

    if (strcmp(name, "finalize") == 0)
        return time_finalize();
    for (size_t i = 0; i < sizeof operations / sizeof *operations; i++) {
        if (strcmp(name, operations[i].name) == 0) {
            double seconds = time_iteration(operations[i].run, turn);
            MPI_Finalize();
            return seconds;
        }
    }
    fail("unknown operation");
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (argc != 5)
        fail("usage: bench OPERATION BYTES WINDOW SECONDS");
    size = atoi(argv[2]);
    window = atoi(argv[3]);
    if (size < 0 || window < 1 || window > MAX_WINDOW)
        fail("the size or the window is out of range");
    outgoing = buffer();
    incoming = buffer();

    double seconds = measure(argv[1], atof(argv[4]));
    if (rank == 0)
        printf("seconds %.6e\n", seconds);
    return EXIT_SUCCESS;
}
