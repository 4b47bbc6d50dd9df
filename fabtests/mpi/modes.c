/* The four send modes in their blocking, nonblocking and persistent forms, at every size. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

typedef int blocking_send(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int request_send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

struct mode {
    blocking_send *blocking;
    request_send *nonblocking;
    request_send *persistent;
};

enum { LARGEST = 4 * MIB + 3 };

static const int sizes[] = {0, 1, 8, 65, KIB, 4 * KIB + 1, 16 * KIB, 100 * KIB, MIB, LARGEST};

/* Every receive is posted before its send starts, as the ready mode requires. */
static void in_every_form(struct mode mode)
{
    enum { BLOCKING, NONBLOCKING, PERSISTENT, FORMS };

    for (int i = 0; i < LENGTH(sizes); i++) {
        int size = sizes[i];
        struct transfer recvs[FORMS], sends[FORMS];
        for (int form = 0; form < FORMS; form++) {
            recvs[form] = start_recv(size, prev, form, WORLD);
            sends[form] = (struct transfer){MPI_REQUEST_NULL, outgoing(size, form)};
        }
        MPI_Barrier(WORLD);

        mode.blocking(sends[BLOCKING].buffer, size, MPI_BYTE, next, BLOCKING, WORLD);
        /* The buffer is the program's again, and the receiver must not see this. */
        memset(sends[BLOCKING].buffer, 0, size);
        mode.nonblocking(sends[NONBLOCKING].buffer, size, MPI_BYTE, next, NONBLOCKING, WORLD,
                         &sends[NONBLOCKING].request);
        mode.persistent(sends[PERSISTENT].buffer, size, MPI_BYTE, next, PERSISTENT, WORLD,
                        &sends[PERSISTENT].request);
        MPI_Start(&sends[PERSISTENT].request);

        for (int form = 0; form < FORMS; form++) {
            finish_recv(&recvs[form], size, prev, form);
            finish_send(&sends[form]);
        }
        MPI_Request_free(&sends[PERSISTENT].request);
    }
}

static void standard(void)
{
    in_every_form((struct mode){MPI_Send, MPI_Isend, MPI_Send_init});
}

static void synchronous(void)
{
    in_every_form((struct mode){MPI_Ssend, MPI_Issend, MPI_Ssend_init});
}

static void ready(void)
{
    in_every_form((struct mode){MPI_Rsend, MPI_Irsend, MPI_Rsend_init});
}

static void buffered(void)
{
    int size = 6 * (LARGEST + MPI_BSEND_OVERHEAD);
    void *space = allocate(size, 1);
    MPI_Buffer_attach(space, size);
    in_every_form((struct mode){MPI_Bsend, MPI_Ibsend, MPI_Bsend_init});
    MPI_Buffer_detach(&space, &size);
    free(space);
}

static void synchronous_waits_for_its_receive(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++) {
        int size = size_classes[i], done;
        struct transfer send = {.buffer = outgoing(size, i)};
        MPI_Issend(send.buffer, size, MPI_BYTE, next, i, WORLD, &send.request);
        MPI_Probe(prev, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        MPI_Test(&send.request, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
        MPI_Barrier(WORLD);
        receive(size, prev, i);
        finish_send(&send);
    }
}

static void persistent_requests_restart(void)
{
    enum { COUNT = 5000, ROUNDS = 8 };
    static int out[COUNT], in[COUNT];
    MPI_Request requests[2];
    MPI_Status statuses[2];

    MPI_Recv_init(in, COUNT, MPI_INT, prev, 0, WORLD, &requests[0]);
    MPI_Send_init(out, COUNT, MPI_INT, next, 0, WORLD, &requests[1]);
    for (int round = 1; round <= ROUNDS; round++) {
        for (int i = 0; i < COUNT; i++)
            out[i] = i * round + rank;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, statuses);
        for (int i = 0; i < COUNT; i++)
            CHECK(in[i] == i * round + prev);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

/* Protocols change at or near powers of two. Each size arrives before its receive is posted. */
static void unexpected_sizes(void)
{
    enum { POWERS = 22, NEAR = 3 };
    struct transfer sends[POWERS][NEAR];

    for (int power = 0; power < POWERS; power++)
        for (int i = 0; i < NEAR; i++)
            sends[power][i] = start_send((1 << power) - 1 + i, next, power * NEAR + i, WORLD);
    MPI_Probe(prev, POWERS * NEAR - 1, WORLD, MPI_STATUS_IGNORE);
    for (int power = POWERS - 1; power >= 0; power--)
        for (int i = 0; i < NEAR; i++)
            receive((1 << power) - 1 + i, prev, power * NEAR + i);
    for (int power = 0; power < POWERS; power++)
        for (int i = 0; i < NEAR; i++)
            finish_send(&sends[power][i]);
}

static void to_self(void)
{
    for (int i = 0; i < LENGTH(sizes); i++) {
        struct transfer early = start_recv(sizes[i], rank, 0, WORLD);
        struct transfer expected = start_send(sizes[i], rank, 0, WORLD);
        struct transfer unexpected = start_send(sizes[i], rank, 1, WORLD);
        finish_recv(&early, sizes[i], rank, 0);
        receive(sizes[i], rank, 1);
        finish_send(&expected);
        finish_send(&unexpected);
    }
}

static void sendrecv_replace(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++) {
        int size = size_classes[i];
        unsigned char *message = outgoing(size, i);
        unsigned char *buffer = memcpy(incoming(size), message, size);
        MPI_Status status;
        MPI_Sendrecv_replace(buffer, size, MPI_BYTE, next, i, prev, i, WORLD, &status);
        CHECK(describes(&status, size, prev, i));
        CHECK(holds(buffer, size, prev, i));
        free(buffer);
        free(message);
    }
}

const struct test_case mode_cases[] = {
    {"modes/standard", standard},
    {"modes/synchronous", synchronous},
    {"modes/ready", ready},
    {"modes/buffered", buffered},
    {"modes/synchronous waits for its receive", synchronous_waits_for_its_receive},
    {"modes/persistent requests restart", persistent_requests_restart},
    {"modes/unexpected sizes", unexpected_sizes},
    {"modes/to self", to_self},
    {"modes/sendrecv_replace", sendrecv_replace},
    {0},
};
