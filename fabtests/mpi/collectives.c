/* Collectives, each at a small and a large count, since the algorithms differ. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

enum { FEW = 3, MANY = 40000 };

/* Two arrays of `ranks` blocks of `count` ints. `out` is filled by `value`, and `in` is zero. */
struct blocks {
    int count, *out, *in;
};

static int value(int owner, int index)
{
    return 3 * index + owner + 1;
}

/* The sum of `value` over the first `owners` ranks. */
static int sum(int owners, int index)
{
    return owners * value(0, index) + owners * (owners - 1) / 2;
}

static bool is_from(const int *block, int count, int owner, int first)
{
    for (int i = 0; i < count; i++)
        if (block[i] != value(owner, first + i))
            return false;
    return true;
}

/* Whether `in` holds a block from each rank, taken at `first` in that rank's `out`. */
static bool is_from_each(struct blocks b, int first)
{
    for (int owner = 0; owner < ranks; owner++)
        if (!is_from(b.in + owner * b.count, b.count, owner, first))
            return false;
    return true;
}

static bool is_sum(struct blocks b, int owners, int first)
{
    for (int i = 0; i < b.count; i++)
        if (b.in[i] != sum(owners, first + i))
            return false;
    return true;
}

static void clear(struct blocks b)
{
    memset(b.in, 0, sizeof *b.in * ranks * b.count);
}

static void at_both_counts(void (*check)(struct blocks))
{
    static const int counts[] = {FEW, MANY};

    for (int i = 0; i < LENGTH(counts); i++) {
        int total = ranks * counts[i];
        struct blocks b = {counts[i], allocate(total, sizeof(int)), allocate(total, sizeof(int))};
        for (int index = 0; index < total; index++)
            b.out[index] = value(rank, index);
        check(b);
        free(b.out);
        free(b.in);
    }
}

static void check_rooted(struct blocks b)
{
    int root = ranks - 1;

    MPI_Bcast(rank == root ? b.out : b.in, b.count, MPI_INT, root, WORLD);
    CHECK(rank == root || is_from(b.in, b.count, root, 0));
    clear(b);
    MPI_Scatter(b.out, b.count, MPI_INT, b.in, b.count, MPI_INT, root, WORLD);
    CHECK(is_from(b.in, b.count, root, rank * b.count));
    clear(b);
    MPI_Gather(b.out, b.count, MPI_INT, b.in, b.count, MPI_INT, root, WORLD);
    CHECK(rank != root || is_from_each(b, 0));
}

static void check_reductions(struct blocks b)
{
    MPI_Reduce(b.out, b.in, b.count, MPI_INT, MPI_SUM, 0, WORLD);
    CHECK(rank != 0 || is_sum(b, ranks, 0));
    clear(b);
    MPI_Allreduce(b.out, b.in, b.count, MPI_INT, MPI_SUM, WORLD);
    CHECK(is_sum(b, ranks, 0));
    MPI_Reduce_scatter_block(b.out, b.in, b.count, MPI_INT, MPI_SUM, WORLD);
    CHECK(is_sum(b, ranks, rank * b.count));
    MPI_Scan(b.out, b.in, b.count, MPI_INT, MPI_SUM, WORLD);
    CHECK(is_sum(b, rank + 1, 0));
}

static void check_all_to_all(struct blocks b)
{
    MPI_Allgather(b.out, b.count, MPI_INT, b.in, b.count, MPI_INT, WORLD);
    CHECK(is_from_each(b, 0));
    clear(b);
    MPI_Alltoall(b.out, b.count, MPI_INT, b.in, b.count, MPI_INT, WORLD);
    CHECK(is_from_each(b, rank * b.count));
}

/* A pair exchanges nothing, half a block or a whole one. */
static void check_uneven(struct blocks b)
{
    int *counts = allocate(ranks, sizeof(int)), *offsets = allocate(ranks, sizeof(int));

    for (int peer = 0; peer < ranks; peer++) {
        counts[peer] = (rank + peer) % 3 * b.count / 2;
        offsets[peer] = peer * b.count;
    }
    MPI_Alltoallv(b.out, counts, offsets, MPI_INT, b.in, counts, offsets, MPI_INT, WORLD);
    for (int peer = 0; peer < ranks; peer++)
        CHECK(is_from(b.in + offsets[peer], counts[peer], peer, rank * b.count));
    free(counts);
    free(offsets);
}

static void check_overlapping(struct blocks b)
{
    struct blocks sums = {b.count, b.out, allocate(b.count, sizeof(int))};
    MPI_Request requests[3];
    MPI_Status statuses[3];

    MPI_Ialltoall(b.out, b.count, MPI_INT, b.in, b.count, MPI_INT, WORLD, &requests[0]);
    MPI_Ibarrier(WORLD, &requests[1]);
    MPI_Iallreduce(sums.out, sums.in, sums.count, MPI_INT, MPI_SUM, WORLD, &requests[2]);
    MPI_Waitall(LENGTH(requests), requests, statuses);
    CHECK(is_from_each(b, rank * b.count));
    CHECK(is_sum(sums, ranks, 0));
    free(sums.in);
}

static void rooted(void)
{
    at_both_counts(check_rooted);
}

static void reductions(void)
{
    at_both_counts(check_reductions);
}

static void all_to_all(void)
{
    at_both_counts(check_all_to_all);
}

static void uneven(void)
{
    at_both_counts(check_uneven);
}

static void overlapping(void)
{
    at_both_counts(check_overlapping);
}

const struct test_case collective_cases[] = {
    {"collectives/rooted", rooted},
    {"collectives/reductions", reductions},
    {"collectives/all to all", all_to_all},
    {"collectives/uneven", uneven},
    {"collectives/overlapping", overlapping},
    {0},
};
