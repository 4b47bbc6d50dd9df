/* What the cases share: the ring of ranks, patterned buffers, and CHECK. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define WORLD MPI_COMM_WORLD
#define KIB 1024
#define MIB (1024 * KIB)
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

/* Every rank runs every case. A topic's list ends with an empty entry. */
struct test_case {
    const char *name;
    void (*run)(void);
};

extern const struct test_case mode_cases[], matching_cases[], probe_cases[], error_cases[],
    datatype_cases[], collective_cases[], communicator_cases[], window_cases[], thread_cases[],
    process_cases[], gpu_cases[];

/* The path of this program. */
extern const char *program;

/* Most cases send to `next` and receive from `prev`, so any number of ranks will do. */
extern int rank, ranks, next, prev;

/* A size that travels eagerly, one that is cut in pieces, and one that needs a rendezvous. */
enum { SMALL = 24, MEDIUM = 6 * KIB + 1, LARGE = 300 * KIB + 7, SIZE_CLASSES = 3 };
extern const int size_classes[SIZE_CLASSES];

/* Names the rank, the case and the condition, and aborts the job. */
_Noreturn void fail(const char *file, int line, const char *condition);

/* Zeroed memory. */
void *allocate(size_t count, size_t size);

/* A message whose every byte depends on its offset, its sender and its tag. */
unsigned char *outgoing(int size, int tag);

/* Room for `size` bytes, and behind it a guard that must stay untouched. */
enum { GUARD = 64 };
unsigned char *incoming(int size);

/* Whether an `incoming` buffer holds that `outgoing` message and nothing behind it. */
bool holds(const unsigned char *buffer, int size, int source, int tag);

/* Whether `size` bytes of an `incoming` buffer, from `offset`, and its guard are unwritten. */
bool untouched(const unsigned char *buffer, int offset, int size);

/* Whether a status tells of `size` bytes from `source` with `tag`. */
bool describes(const MPI_Status *status, int size, int source, int tag);

/* A nonblocking transfer that owns its buffer. */
struct transfer {
    MPI_Request request;
    unsigned char *buffer;
};

struct transfer start_send(int size, int dest, int tag, MPI_Comm comm);
struct transfer start_recv(int size, int source, int tag, MPI_Comm comm);
void finish_send(struct transfer *send);

/* Waits, and checks that the status and the payload are those of the given message. */
void finish_recv(struct transfer *recv, int size, int source, int tag);

/* Receives a message in WORLD and checks it. */
void receive(int size, int source, int tag);

/* Returns the target of a one-sided operation, and counts it if that is another rank. */
int counted(int target);

/* Prints the count of all ranks, unless it is 0. */
void report_accesses(void);

/* A window of `count` zeroed words. The caller frees `memory`. */
MPI_Win open_counters(int count, int64_t **memory);

/* Adds one to a word of such a window, and returns what it held. */
int64_t draw(MPI_Win window, int target, int index);

/* If this process was spawned, does a child's part and returns true. */
bool serve_parent(void);

#endif
