/* Peers that a job meets after its start. */
#include "check.h"

#include <stdlib.h>

enum { CHILDREN = 2 };

/* Every rank sends each size to every rank of the other group, and then the groups part. */
static void greet_and_part(MPI_Comm *bridge)
{
    int others;

    MPI_Comm_remote_size(*bridge, &others);
    struct transfer *sends = allocate(others, sizeof *sends);
    for (int i = 0; i < SIZE_CLASSES; i++) {
        for (int other = 0; other < others; other++)
            sends[other] = start_send(size_classes[i], other, i, *bridge);
        for (int other = 0; other < others; other++) {
            struct transfer recv = start_recv(size_classes[i], other, i, *bridge);
            finish_recv(&recv, size_classes[i], other, i);
        }
        for (int other = 0; other < others; other++)
            finish_send(&sends[other]);
    }
    free(sends);
    MPI_Comm_disconnect(bridge);
}

bool serve_parent(void)
{
    MPI_Comm parent;

    MPI_Comm_get_parent(&parent);
    if (parent == MPI_COMM_NULL)
        return false;
    greet_and_part(&parent);
    return true;
}

/* The second children may be given the addresses of the first. */
static void spawn_twice(void)
{
    for (int i = 0; i < 2; i++) {
        MPI_Comm children;
        MPI_Comm_spawn(program, MPI_ARGV_NULL, CHILDREN, MPI_INFO_NULL, 0, WORLD, &children,
                       MPI_ERRCODES_IGNORE);
        greet_and_part(&children);
    }
}

static void connect_and_accept(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    int parity = rank % 2, others, sum;
    MPI_Comm half, bridge;

    MPI_Comm_split(WORLD, parity, rank, &half);
    if (rank == 0)
        MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    (parity ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &bridge);

    MPI_Comm_remote_size(bridge, &others);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, bridge);
    CHECK(others == (ranks + parity) / 2 && sum == others * (others - parity));

    MPI_Comm_disconnect(&bridge);
    if (rank == 0)
        MPI_Close_port(port);
    MPI_Comm_free(&half);
}

const struct test_case process_cases[] = {
    {"processes/connect and accept", connect_and_accept},
    {"processes/spawn twice", spawn_twice},
    {0},
};
