/* Which receive takes which message: wildcards, and order. */
#include "check.h"

#include <stdlib.h>

static void any_source(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++) {
        int size = size_classes[i];
        struct transfer send = start_send(size, 0, i, WORLD);
        bool *seen = allocate(ranks, sizeof *seen);
        for (int n = 0; rank == 0 && n < ranks; n++) {
            unsigned char *buffer = incoming(size);
            MPI_Status status;
            MPI_Recv(buffer, size, MPI_BYTE, MPI_ANY_SOURCE, i, WORLD, &status);
            int source = status.MPI_SOURCE;
            CHECK(source >= 0 && source < ranks && !seen[source]);
            CHECK(describes(&status, size, source, i) && holds(buffer, size, source, i));
            seen[source] = true;
            free(buffer);
        }
        free(seen);
        finish_send(&send);
    }
}

/* All senders use one tag, so only the source tells their messages apart. */
static void directed_receives(void)
{
    struct transfer *sends = allocate(ranks, sizeof *sends);
    for (int dest = 0; dest < ranks; dest++)
        sends[dest] = start_send(MEDIUM, dest, 0, WORLD);
    MPI_Barrier(WORLD);
    for (int source = ranks - 1; source >= 0; source--)
        receive(MEDIUM, source, 0);
    for (int dest = 0; dest < ranks; dest++)
        finish_send(&sends[dest]);
    free(sends);
}

/* A small message must not pass a large one, whether or not the receives came first. */
static void no_overtaking(bool expected)
{
    enum { MESSAGES = 30 };
    struct transfer sends[MESSAGES], recvs[MESSAGES];

    for (int i = 0; expected && i < MESSAGES; i++)
        recvs[i] = start_recv(LARGE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD);
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++)
        sends[i] = start_send(size_classes[i % SIZE_CLASSES], next, i, WORLD);
    if (!expected) {
        MPI_Probe(prev, MESSAGES - 1, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < MESSAGES; i++)
            recvs[i] = start_recv(LARGE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD);
    }
    for (int i = 0; i < MESSAGES; i++) {
        finish_recv(&recvs[i], size_classes[i % SIZE_CLASSES], prev, i);
        finish_send(&sends[i]);
    }
}

static void expected_order(void)
{
    no_overtaking(true);
}

static void unexpected_order(void)
{
    no_overtaking(false);
}

/* Each receive matches each message, by a different mask. Sizes tell the messages apart. */
static void oldest_receive_wins(void)
{
    enum { TAG = 5, MESSAGES = 12 };
    struct transfer sends[MESSAGES], recvs[MESSAGES];

    /* This one stays at the head of the queue, so that every match has to search. */
    struct transfer bystander = start_recv(SMALL, prev, TAG + 1, WORLD);
    for (int i = 0; i < MESSAGES; i++)
        recvs[i] = start_recv(MESSAGES, i & 1 ? MPI_ANY_SOURCE : prev, i & 2 ? MPI_ANY_TAG : TAG,
                              WORLD);
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++)
        sends[i] = start_send(i, next, TAG, WORLD);
    struct transfer last = start_send(SMALL, next, TAG + 1, WORLD);
    for (int i = 0; i < MESSAGES; i++) {
        finish_recv(&recvs[i], i, prev, TAG);
        finish_send(&sends[i]);
    }
    finish_recv(&bystander, SMALL, prev, TAG + 1);
    finish_send(&last);
}

/* More than a ring or a completion queue holds, and taken last first. */
static void deep_queue(void)
{
    enum { MESSAGES = 1000 };
    static struct transfer sends[MESSAGES];

    for (int i = 0; i < MESSAGES; i++)
        sends[i] = start_send(i, next, i, WORLD);
    for (int i = MESSAGES - 1; i >= 0; i--)
        receive(i, prev, i);
    for (int i = 0; i < MESSAGES; i++)
        finish_send(&sends[i]);
}

static void largest_tag(void)
{
    int *bound, found;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &found);
    CHECK(found);
    struct transfer low = start_send(SMALL, next, *bound / 2, WORLD);
    struct transfer high = start_send(SMALL, next, *bound, WORLD);
    receive(SMALL, prev, *bound);
    receive(SMALL, prev, *bound / 2);
    finish_send(&low);
    finish_send(&high);
}

const struct test_case matching_cases[] = {
    {"matching/any source", any_source},
    {"matching/directed receives", directed_receives},
    {"matching/expected order", expected_order},
    {"matching/unexpected order", unexpected_order},
    {"matching/oldest receive wins", oldest_receive_wins},
    {"matching/deep queue", deep_queue},
    {"matching/largest tag", largest_tag},
    {0},
};
