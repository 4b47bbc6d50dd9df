/* One-sided communication, with each kind of window and of synchronisation. */
#include "check.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 50 };

static atomic_int accesses;

int counted(int target)
{
    accesses += target != rank;
    return target;
}

void report_accesses(void)
{
    int own = accesses, total;
    MPI_Reduce(&own, &total, 1, MPI_INT, MPI_SUM, 0, WORLD);
    if (rank == 0 && total > 0)
        printf("accesses %d\n", total);
}

MPI_Win open_counters(int count, int64_t **memory)
{
    MPI_Win window;
    MPI_Info info;

    /* Without these, MPICH has the target's program do every atomic. */
    MPI_Info_create(&info);
    MPI_Info_set(info, "disable_shm_accumulate", "true");
    MPI_Info_set(info, "accumulate_ops", "same_op");
    *memory = allocate(count, sizeof **memory);
    MPI_Win_create(*memory, count * sizeof **memory, sizeof **memory, info, WORLD, &window);
    MPI_Info_free(&info);
    return window;
}

int64_t draw(MPI_Win window, int target, int index)
{
    int64_t one = 1, before;
    MPI_Fetch_and_op(&one, &before, MPI_INT64_T, counted(target), index, MPI_SUM, window);
    MPI_Win_flush(target, window);
    return before;
}

static void close_window(MPI_Win *window, void *memory)
{
    MPI_Win_free(window);
    free(memory);
}

static void put_and_get_between_fences(void)
{
    for (int i = 0; i < SIZE_CLASSES; i++) {
        int size = size_classes[i];
        unsigned char *memory = incoming(size), *sent = outgoing(size, i), *back = incoming(size);
        MPI_Win window;

        MPI_Win_create(memory, size, 1, MPI_INFO_NULL, WORLD, &window);
        MPI_Win_fence(0, window);
        MPI_Put(sent, size, MPI_BYTE, counted(next), 0, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(memory, size, prev, i));
        MPI_Get(back, size, MPI_BYTE, counted(next), 0, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(back, size, rank, i));

        close_window(&window, memory);
        free(sent);
        free(back);
    }
}

/* An MPI may pack these into messages, so they are not counted. */
static void strided_puts_between_neighbours(void)
{
    enum { COUNT = 500 };
    int64_t *memory, values[COUNT];
    MPI_Win window = open_counters(2 * COUNT, &memory);
    MPI_Datatype every_other;
    MPI_Group world, origin, target;

    for (int i = 0; i < COUNT; i++)
        values[i] = rank * COUNT + i + 1;
    MPI_Type_vector(COUNT, 1, 2, MPI_INT64_T, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &prev, &origin);
    MPI_Group_incl(world, 1, &next, &target);

    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Put(values, COUNT, MPI_INT64_T, next, 1, 1, every_other, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    for (int i = 0; i < COUNT; i++)
        CHECK(memory[2 * i] == 0 && memory[2 * i + 1] == prev * COUNT + i + 1);

    MPI_Group_free(&origin);
    MPI_Group_free(&target);
    MPI_Group_free(&world);
    MPI_Type_free(&every_other);
    close_window(&window, memory);
}

/* Only the lock keeps an increment from being lost. */
static void exclusive_locks(void)
{
    int64_t *memory, value;
    MPI_Win window = open_counters(1, &memory);

    for (int i = 0; i < ROUNDS / 5; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_INT64_T, counted(0), 0, 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, counted(0), 0, 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_free(&window);
    CHECK(*memory == (rank == 0 ? ranks * (ROUNDS / 5) : 0));
    free(memory);
}

static void accumulates(void)
{
    enum { COUNT = 1000 };
    static int64_t terms[COUNT], fetched[COUNT];
    int64_t *memory;
    MPI_Win window = open_counters(COUNT + 1, &memory);
    double candidate = rank + 0.5, largest;

    for (int i = 0; i < COUNT; i++)
        terms[i] = (int64_t)i * (rank + 1);
    MPI_Win_fence(0, window);
    for (int target = 0; target < ranks; target++) {
        MPI_Accumulate(terms, COUNT, MPI_INT64_T, counted(target), 0, COUNT, MPI_INT64_T, MPI_SUM,
                       window);
        MPI_Accumulate(&candidate, 1, MPI_DOUBLE, counted(target), COUNT, 1, MPI_DOUBLE, MPI_MAX,
                       window);
    }
    MPI_Win_fence(0, window);
    MPI_Get_accumulate(terms, COUNT, MPI_INT64_T, fetched, COUNT, MPI_INT64_T, counted(next), 0,
                       COUNT, MPI_INT64_T, MPI_REPLACE, window);
    MPI_Win_fence(0, window);

    for (int64_t i = 0; i < COUNT; i++)
        CHECK(fetched[i] == i * ranks * (ranks + 1) / 2 && memory[i] == i * (prev + 1));
    memcpy(&largest, &memory[COUNT], sizeof largest);
    CHECK(largest == ranks - 0.5);
    close_window(&window, memory);
}

static void fetch_and_op_draws_each_ticket_once(void)
{
    int64_t *memory;
    MPI_Win window = open_counters(1, &memory);
    int tickets = ranks * ROUNDS, *drawn = allocate(tickets, sizeof *drawn);

    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ROUNDS; i++) {
        int64_t ticket = draw(window, 0, 0);
        CHECK(0 <= ticket && ticket < tickets);
        drawn[ticket]++;
    }
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, drawn, tickets, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < tickets; i++)
        CHECK(drawn[i] == 1);
    free(drawn);
    close_window(&window, memory);
}

/* All ranks claim every slot, and all must name the same winner. */
static void compare_and_swap_has_one_winner(void)
{
    int64_t *memory, nobody = 0, me = rank + 1, winners[ROUNDS], holders[ROUNDS];
    MPI_Win window = open_counters(ROUNDS, &memory);

    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Compare_and_swap(&me, &nobody, &winners[i], MPI_INT64_T, counted(i % ranks), i, window);
        MPI_Win_flush(i % ranks, window);
        if (winners[i] == nobody)
            winners[i] = me;
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Allreduce(memory, holders, ROUNDS, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK(memcmp(winners, holders, sizeof winners) == 0);
    free(memory);
}

static void allocated_with_requests(void)
{
    unsigned char *memory, *sent = outgoing(LARGE, 1), *back = incoming(LARGE);
    MPI_Request request;
    MPI_Win window;

    MPI_Win_allocate(LARGE, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
    MPI_Rput(sent, LARGE, MPI_BYTE, counted(next), 0, LARGE, MPI_BYTE, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    memset(sent, 0, LARGE);
    MPI_Win_flush(next, window);
    MPI_Rget(back, LARGE, MPI_BYTE, counted(next), 0, LARGE, MPI_BYTE, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(holds(back, LARGE, rank, 1));
    MPI_Win_unlock(next, window);
    close_window(&window, sent);
    free(back);
}

static void dynamic_memory_comes_and_goes(void)
{
    MPI_Win window;

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; i < SIZE_CLASSES; i++) {
        int size = size_classes[i];
        unsigned char *memory = incoming(size), *sent = outgoing(size, i), *back = incoming(size);
        MPI_Aint own, theirs;

        MPI_Win_attach(window, memory, size);
        MPI_Get_address(memory, &own);
        MPI_Sendrecv(&own, 1, MPI_AINT, prev, 0, &theirs, 1, MPI_AINT, next, 0, WORLD,
                     MPI_STATUS_IGNORE);
        MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
        MPI_Put(sent, size, MPI_BYTE, counted(next), theirs, size, MPI_BYTE, window);
        MPI_Win_flush(next, window);
        MPI_Get(back, size, MPI_BYTE, counted(next), theirs, size, MPI_BYTE, window);
        MPI_Win_unlock(next, window);
        MPI_Barrier(WORLD);
        MPI_Win_detach(window, memory);
        CHECK(holds(back, size, rank, i) && holds(memory, size, prev, i));

        free(memory);
        free(sent);
        free(back);
    }
    MPI_Win_free(&window);
}

const struct test_case window_cases[] = {
    {"windows/put and get between fences", put_and_get_between_fences},
    {"windows/strided puts between neighbours", strided_puts_between_neighbours},
    {"windows/exclusive locks", exclusive_locks},
    {"windows/accumulates", accumulates},
    {"windows/fetch and op draws each ticket once", fetch_and_op_draws_each_ticket_once},
    {"windows/compare and swap has one winner", compare_and_swap_has_one_winner},
    {"windows/allocated with requests", allocated_with_requests},
    {"windows/dynamic memory comes and goes", dynamic_memory_comes_and_goes},
    {0},
};
