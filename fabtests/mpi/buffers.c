/* Patterned buffers, and transfers that check them. */
#include "check.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { BLANK = 0xa5 };

const int size_classes[SIZE_CLASSES] = {SMALL, MEDIUM, LARGE};

/* The top byte of a product has no short period, so a misplaced piece shows. */
static unsigned char pattern(int offset, int source, int tag)
{
    uint32_t position = (uint32_t)offset + 7919u * (uint32_t)source + 104729u * (uint32_t)tag;
    return (unsigned char)((position * 2654435761u) >> 24);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    CHECK(memory != NULL);
    return memory;
}

unsigned char *outgoing(int size, int tag)
{
    unsigned char *buffer = allocate(size, 1);
    for (int i = 0; i < size; i++)
        buffer[i] = pattern(i, rank, tag);
    return buffer;
}

unsigned char *incoming(int size)
{
    return memset(allocate(size + GUARD, 1), BLANK, size + GUARD);
}

bool holds(const unsigned char *buffer, int size, int source, int tag)
{
    for (int i = 0; i < size; i++)
        if (buffer[i] != pattern(i, source, tag))
            return false;
    return untouched(buffer, size, 0);
}

bool untouched(const unsigned char *buffer, int offset, int size)
{
    for (int i = offset; i < offset + size + GUARD; i++)
        if (buffer[i] != BLANK)
            return false;
    return true;
}

bool describes(const MPI_Status *status, int size, int source, int tag)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count == size && status->MPI_SOURCE == source && status->MPI_TAG == tag;
}

struct transfer start_send(int size, int dest, int tag, MPI_Comm comm)
{
    struct transfer send = {.buffer = outgoing(size, tag)};
    MPI_Isend(send.buffer, size, MPI_BYTE, dest, tag, comm, &send.request);
    return send;
}

struct transfer start_recv(int size, int source, int tag, MPI_Comm comm)
{
    struct transfer recv = {.buffer = incoming(size)};
    MPI_Irecv(recv.buffer, size, MPI_BYTE, source, tag, comm, &recv.request);
    return recv;
}

void finish_send(struct transfer *send)
{
    MPI_Wait(&send->request, MPI_STATUS_IGNORE);
    free(send->buffer);
}

void finish_recv(struct transfer *recv, int size, int source, int tag)
{
    MPI_Status status;
    MPI_Wait(&recv->request, &status);
    CHECK(describes(&status, size, source, tag));
    CHECK(holds(recv->buffer, size, source, tag));
    free(recv->buffer);
}

void receive(int size, int source, int tag)
{
    struct transfer recv = start_recv(size, source, tag, WORLD);
    finish_recv(&recv, size, source, tag);
}
