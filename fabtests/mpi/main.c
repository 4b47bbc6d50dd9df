/* Runs every case, or those whose names contain the argument. */
#include "check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int rank, ranks, next, prev;

static const char *current = "start";

static const struct test_case *const topics[] = {
    mode_cases,     matching_cases,   probe_cases,        error_cases,
    datatype_cases, collective_cases, communicator_cases,
};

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
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks >= 2);
    next = (rank + 1) % ranks;
    prev = (rank + ranks - 1) % ranks;

    const char *filter = argc > 1 ? argv[1] : "";
    int passed = 0;
    for (int i = 0; i < LENGTH(topics); i++) {
        for (const struct test_case *test = topics[i]; test->name; test++) {
            if (strstr(test->name, filter)) {
                run(test);
                passed++;
            }
        }
    }
    CHECK(passed > 0);
    last_words();

    MPI_Finalize();
    if (rank == 0)
        printf("passed %d cases\n", passed);
    return EXIT_SUCCESS;
}
