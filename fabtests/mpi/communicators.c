/* Communicators, which share an endpoint and differ only in tag bits. */
#include "check.h"

/* One source and tag in every communicator; sizes tell the messages apart. */
static void duplicates_are_separate(void)
{
    enum { COPIES = 6 };
    MPI_Comm copies[COPIES];
    struct transfer sends[COPIES];

    for (int i = 0; i < COPIES; i++)
        MPI_Comm_dup(WORLD, &copies[i]);
    for (int i = 0; i < COPIES; i++)
        sends[i] = start_send(SMALL + i, next, 0, copies[i]);
    for (int i = COPIES - 1; i >= 0; i--) {
        struct transfer recv = start_recv(MEDIUM, MPI_ANY_SOURCE, MPI_ANY_TAG, copies[i]);
        finish_recv(&recv, SMALL + i, prev, 0);
    }
    for (int i = 0; i < COPIES; i++) {
        finish_send(&sends[i]);
        MPI_Comm_free(&copies[i]);
    }
}

/* A status names the source by its rank in the communicator, not in the world. */
static void renumbered(void)
{
    MPI_Comm reversed;
    MPI_Status status;
    int sender;

    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Sendrecv(&rank, 1, MPI_INT, ranks - 1 - next, 0, &sender, 1, MPI_INT, MPI_ANY_SOURCE, 0,
                 reversed, &status);
    CHECK(sender == prev && status.MPI_SOURCE == ranks - 1 - prev);
    MPI_Comm_free(&reversed);
}

static int sum_of_ranks(int parity)
{
    int sum = 0;
    for (int i = parity; i < ranks; i += 2)
        sum += i;
    return sum;
}

static void halves_and_their_bridge(void)
{
    int parity = rank % 2, sum;
    MPI_Comm half, bridge, merged;

    MPI_Comm_split(WORLD, parity, rank, &half);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, half);
    CHECK(sum == sum_of_ranks(parity));

    MPI_Intercomm_create(half, 0, WORLD, !parity, 0, &bridge);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, bridge);
    CHECK(sum == sum_of_ranks(!parity));

    MPI_Intercomm_merge(bridge, parity, &merged);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(sum == sum_of_ranks(0) + sum_of_ranks(1));

    MPI_Comm_free(&merged);
    MPI_Comm_free(&bridge);
    MPI_Comm_free(&half);
}

const struct test_case communicator_cases[] = {
    {"communicators/duplicates are separate", duplicates_are_separate},
    {"communicators/renumbered", renumbered},
    {"communicators/halves and their bridge", halves_and_their_bridge},
    {0},
};
