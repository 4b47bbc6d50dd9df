/* Derived types, which an MPI either packs or hands over as an I/O vector. */
#include "check.h"

#include <stdlib.h>

/* `blocks` runs of `width` ints, one every `stride`. */
struct layout {
    int blocks, width, stride;
};

static MPI_Datatype vector_of(struct layout layout)
{
    MPI_Datatype type;
    MPI_Type_vector(layout.blocks, layout.width, layout.stride, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

/* The element's number in the message, from 1 and marked by its sender; 0 in a gap. */
static int element(struct layout layout, int index, int sender)
{
    int block = index / layout.stride, column = index % layout.stride;
    return column < layout.width ? (block * layout.width + column + 1) * ranks + sender : 0;
}

static void reshape(struct layout from, struct layout to)
{
    MPI_Datatype send_type = vector_of(from), recv_type = vector_of(to);
    int *out = allocate(from.blocks * from.stride, sizeof *out);
    int *in = allocate(to.blocks * to.stride, sizeof *in);

    for (int i = 0; i < from.blocks * from.stride; i++)
        out[i] = element(from, i, rank);
    MPI_Sendrecv(out, 1, send_type, next, 0, in, 1, recv_type, prev, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < to.blocks * to.stride; i++)
        CHECK(in[i] == element(to, i, prev));

    free(out);
    free(in);
    MPI_Type_free(&send_type);
    MPI_Type_free(&recv_type);
}

static void vectors(void)
{
    static const int counts[] = {12, 3 * KIB, 192 * KIB};

    for (int i = 0; i < LENGTH(counts); i++) {
        int count = counts[i];
        struct layout contiguous = {1, count, count};
        struct layout fine = {count / 2, 2, 3};
        struct layout coarse = {3, count / 3, count / 3 + 5};
        reshape(fine, contiguous);
        reshape(contiguous, fine);
        reshape(coarse, fine);
        reshape(contiguous, coarse);
        reshape(coarse, coarse);
    }
}

static void indexed(void)
{
    static const int lengths[] = {2, 1, 3}, offsets[] = {7, 0, 2}, picked[] = {7, 8, 0, 2, 3, 4};
    int out[9], in[LENGTH(picked)];
    MPI_Datatype type;

    MPI_Type_indexed(LENGTH(lengths), lengths, offsets, MPI_INT, &type);
    MPI_Type_commit(&type);
    for (int i = 0; i < LENGTH(out); i++)
        out[i] = 100 * rank + i;
    MPI_Sendrecv(out, 1, type, next, 0, in, LENGTH(in), MPI_INT, prev, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < LENGTH(in); i++)
        CHECK(in[i] == 100 * prev + picked[i]);
    MPI_Type_free(&type);
}

/* The message is shorter than the receive, too. */
static void structures(void)
{
    enum { SENT = 3000, ROOM = SENT + 10 };
    static struct particle {
        char kind;
        double mass;
        int id;
    } out[SENT], in[ROOM];
    const int lengths[] = {1, 1, 1};
    const MPI_Aint offsets[] = {offsetof(struct particle, kind), offsetof(struct particle, mass),
                                offsetof(struct particle, id)};
    const MPI_Datatype members[] = {MPI_CHAR, MPI_DOUBLE, MPI_INT};
    MPI_Datatype fields, type;
    MPI_Status status;
    int count;

    MPI_Type_create_struct(LENGTH(members), lengths, offsets, members, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(struct particle), &type);
    MPI_Type_commit(&type);
    for (int i = 0; i < SENT; i++)
        out[i] = (struct particle){(char)('a' + i % 26), i / 4.0, i + rank};
    MPI_Sendrecv(out, SENT, type, next, 0, in, ROOM, type, prev, 0, WORLD, &status);

    MPI_Get_count(&status, type, &count);
    CHECK(count == SENT && in[SENT].kind == 0);
    for (int i = 0; i < SENT; i++)
        CHECK(in[i].kind == 'a' + i % 26 && in[i].mass == i / 4.0 && in[i].id == i + prev);
    MPI_Type_free(&type);
    MPI_Type_free(&fields);
}

const struct test_case datatype_cases[] = {
    {"datatypes/vectors", vectors},
    {"datatypes/indexed", indexed},
    {"datatypes/structures", structures},
    {0},
};
