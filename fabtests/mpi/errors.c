/* Receives that end in an error entry: cancelled, or truncated. */
#include "check.h"

#include <stdlib.h>

static bool cancel(struct transfer *recv, MPI_Status *status)
{
    int cancelled;
    MPI_Cancel(&recv->request);
    MPI_Wait(&recv->request, status);
    MPI_Test_cancelled(status, &cancelled);
    return cancelled;
}

/* The messages go to the receives on either side of the cancelled ones. */
static void cancelled_receives_take_nothing(void)
{
    struct transfer first = start_recv(SMALL, prev, 0, WORLD);
    struct transfer directed = start_recv(LARGE, prev, 0, WORLD);
    struct transfer wildcard = start_recv(LARGE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD);
    struct transfer last = start_recv(LARGE, prev, 0, WORLD);
    MPI_Status status;

    CHECK(cancel(&wildcard, &status));
    CHECK(cancel(&directed, &status));
    MPI_Barrier(WORLD);

    struct transfer small = start_send(SMALL, next, 0, WORLD);
    struct transfer large = start_send(LARGE, next, 0, WORLD);
    finish_recv(&first, SMALL, prev, 0);
    finish_recv(&last, LARGE, prev, 0);
    finish_send(&small);
    finish_send(&large);
    CHECK(untouched(directed.buffer, 0, LARGE) && untouched(wildcard.buffer, 0, LARGE));
    free(directed.buffer);
    free(wildcard.buffer);
}

/* Either side may win the race, but the message arrives exactly once. */
static void cancel_races_a_send(void)
{
    for (int tag = 0; tag < 5 * SIZE_CLASSES; tag++) {
        int size = size_classes[tag % SIZE_CLASSES];
        struct transfer recv = start_recv(size, prev, tag, WORLD);
        struct transfer send = start_send(size, next, tag, WORLD);
        MPI_Status status;

        if (tag % 2)
            MPI_Barrier(WORLD);
        if (cancel(&recv, &status)) {
            CHECK(untouched(recv.buffer, 0, size));
            receive(size, prev, tag);
        } else {
            CHECK(describes(&status, size, prev, tag) && holds(recv.buffer, size, prev, tag));
        }
        free(recv.buffer);
        finish_send(&send);
    }
}

/* The receive fails, nothing is written past its end, and the next message is whole. */
static void truncate_one(int size, bool expected)
{
    int room = size / 2, class;
    struct transfer recv = {0};

    if (expected)
        recv = start_recv(room, prev, 0, WORLD);
    MPI_Barrier(WORLD);
    struct transfer oversized = start_send(size, next, 0, WORLD);
    struct transfer follower = start_send(size, next, 1, WORLD);
    if (!expected) {
        MPI_Probe(prev, 0, WORLD, MPI_STATUS_IGNORE);
        recv = start_recv(room, prev, 0, WORLD);
    }

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Wait(&recv.request, MPI_STATUS_IGNORE), &class);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    CHECK(class == MPI_ERR_TRUNCATE);
    CHECK(untouched(recv.buffer, room, 0));
    free(recv.buffer);

    receive(size, prev, 1);
    finish_send(&oversized);
    finish_send(&follower);
}

static void expected_truncation(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++)
        truncate_one(size_classes[i], true);
}

static void unexpected_truncation(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++)
        truncate_one(size_classes[i], false);
}

const struct test_case error_cases[] = {
    {"errors/cancelled receives take nothing", cancelled_receives_take_nothing},
    {"errors/cancel races a send", cancel_races_a_send},
    {"errors/expected truncation", expected_truncation},
    {"errors/unexpected truncation", unexpected_truncation},
    {0},
};
