/* Probes, which become FI_PEEK, and matched probes, which become FI_CLAIM. */
#include "check.h"

#include <stdlib.h>

static void misses(void)
{
    int found;
    MPI_Message message;
    MPI_Status status;

    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
    CHECK(!found);
    MPI_Barrier(WORLD);

    struct transfer send = start_send(SMALL, next, 1, WORLD);
    MPI_Probe(prev, 1, WORLD, &status);
    MPI_Iprobe(prev, 2, WORLD, &found, &status);
    CHECK(!found);
    MPI_Improbe(rank, 1, WORLD, &found, &message, &status);
    CHECK(!found);
    receive(SMALL, prev, 1);
    finish_send(&send);
}

static void probe_leaves_the_message(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++) {
        int size = size_classes[i], found;
        MPI_Status status;
        struct transfer send = start_send(size, next, i, WORLD);
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(describes(&status, size, prev, i));
        MPI_Iprobe(prev, i, WORLD, &found, &status);
        CHECK(found && describes(&status, size, prev, i));
        receive(size, prev, i);
        finish_send(&send);
    }
}

static void receive_claimed(MPI_Message *message, int size, int tag)
{
    struct transfer recv = {.buffer = incoming(size)};
    MPI_Imrecv(recv.buffer, size, MPI_BYTE, message, &recv.request);
    finish_recv(&recv, size, prev, tag);
}

/* Two messages with one envelope: the ordinary receive must get the second. */
static void matched_probe_takes_the_message(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++) {
        int size = size_classes[i];
        struct transfer first = start_send(size, next, i, WORLD);
        struct transfer second = start_send(size - 1, next, i, WORLD);
        unsigned char *buffer = incoming(size);
        MPI_Message message;
        MPI_Status status;

        MPI_Mprobe(MPI_ANY_SOURCE, i, WORLD, &message, &status);
        CHECK(describes(&status, size, prev, i));
        receive(size - 1, prev, i);
        MPI_Mrecv(buffer, size, MPI_BYTE, &message, &status);
        CHECK(describes(&status, size, prev, i) && holds(buffer, size, prev, i));
        free(buffer);
        finish_send(&first);
        finish_send(&second);
    }
}

static void claims_in_reverse(void)
{
    struct transfer sends[SIZE_CLASSES];
    MPI_Message messages[SIZE_CLASSES];

    for (int i = 0; i < SIZE_CLASSES; i++)
        sends[i] = start_send(size_classes[i], next, i, WORLD);
    for (int i = 0; i < SIZE_CLASSES; i++) {
        MPI_Status status;
        for (int found = 0; !found;)
            MPI_Improbe(prev, MPI_ANY_TAG, WORLD, &found, &messages[i], &status);
        CHECK(describes(&status, size_classes[i], prev, i));
    }
    for (int i = SIZE_CLASSES - 1; i >= 0; i--)
        receive_claimed(&messages[i], size_classes[i], i);
    for (int i = 0; i < SIZE_CLASSES; i++)
        finish_send(&sends[i]);
}

/* Open MPI 4 never acknowledges such a send, whatever the provider. */
#if !defined(OPEN_MPI) || OMPI_MAJOR_VERSION >= 5
#define ACKNOWLEDGES_CLAIMS
static void claim_of_a_synchronous_send(void)
{
    struct transfer send = {.buffer = outgoing(MEDIUM, 0)};
    MPI_Message message;

    MPI_Issend(send.buffer, MEDIUM, MPI_BYTE, next, 0, WORLD, &send.request);
    MPI_Mprobe(prev, 0, WORLD, &message, MPI_STATUS_IGNORE);
    receive_claimed(&message, MEDIUM, 0);
    finish_send(&send);
}
#endif

const struct test_case probe_cases[] = {
    {"probes/misses", misses},
    {"probes/probe leaves the message", probe_leaves_the_message},
    {"probes/matched probe takes the message", matched_probe_takes_the_message},
    {"probes/claims in reverse", claims_in_reverse},
#ifdef ACKNOWLEDGES_CLAIMS
    {"probes/claim of a synchronous send", claim_of_a_synchronous_send},
#endif
    {0},
};
