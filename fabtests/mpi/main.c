/* usage: mpi-check [FILTER [SUITE]]. Runs the suite's cases whose names contain the filter. */
#include "check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int rank, ranks, next, prev;
const char *program;

static const char *current = "start";

/* Each needs other things of an MPI, and so is a job of its own. The first is the default. */
static const struct suite {
    const char *name;
    int threading;
    const struct test_case *topics[8];
} suites[] = {
    {"messages",
     MPI_THREAD_SINGLE,
     {mode_cases, matching_cases, probe_cases, error_cases, datatype_cases, collective_cases,
      communicator_cases}},
    {"windows", MPI_THREAD_SINGLE, {window_cases}},
    {"threads", MPI_THREAD_MULTIPLE, {thread_cases}},
    {"processes", MPI_THREAD_SINGLE, {process_cases}},
    {"gpu", MPI_THREAD_SINGLE, {gpu_cases}},
};

static const struct suite *find_suite(const char *name)
{
    for (int i = 0; i < LENGTH(suites); i++)
        if (strcmp(suites[i].name, name) == 0)
            return &suites[i];
    fprintf(stderr, "there is no suite `%s`\n", name);
    exit(EXIT_FAILURE);
}

void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "FAILED on rank %d, %s: %s:%d: %s\n", rank, current, file, line, condition);
    MPI_Abort(WORLD, EXIT_FAILURE);
    abort();
}

/* The name comes first, so that the last line of a hung job tells where it hangs. */
static void run(const struct test_case *test)
{
    current = test->name;
    if (rank == 0) {
        printf("case %s\n", test->name);
        fflush(stdout);
    }
    test->run();
    MPI_Barrier(WORLD);
}

/* No barrier follows: a sender may be gone before its receiver looks. */
static void last_words(void)
{
    current = "last words";
    if (rank != 0) {
        struct transfer send = start_send(SMALL, 0, 0, WORLD);
        finish_send(&send);
        return;
    }
    for (int source = ranks - 1; source > 0; source--)
        receive(SMALL, source, 0);
}

int main(int argc, char **argv)
{
    const struct suite *suite = argc > 2 ? find_suite(argv[2]) : suites;
    const char *filter = argc > 1 ? argv[1] : "";
    int threading;

    program = argv[0];
    MPI_Init_thread(&argc, &argv, suite->threading, &threading);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks >= 2 && threading >= suite->threading);
    next = (rank + 1) % ranks;
    prev = (rank + ranks - 1) % ranks;

    if (serve_parent())
        return MPI_Finalize();

    int passed = 0;
    for (int i = 0; suite->topics[i]; i++) {
        for (const struct test_case *test = suite->topics[i]; test->name; test++) {
            if (strstr(test->name, filter)) {
                run(test);
                passed++;
            }
        }
    }
    CHECK(passed > 0);
    report_accesses();
    last_words();

    MPI_Finalize();
    if (rank == 0)
        printf("passed %d cases\n", passed);
    return EXIT_SUCCESS;
}
