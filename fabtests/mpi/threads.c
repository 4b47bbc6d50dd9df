/* MPI_THREAD_MULTIPLE. */
#include "check.h"

#include <stdlib.h>
#include <threads.h>

enum { THREADS = 3, ROUNDS = 12 };

static MPI_Win window;

/* Runs `work` on each of the threads, with its number. */
static void in_parallel(thrd_start_t work)
{
    thrd_t threads[THREADS];
    int numbers[THREADS];

    for (int i = 0; i < THREADS; i++) {
        numbers[i] = i;
        CHECK(thrd_create(&threads[i], work, &numbers[i]) == thrd_success);
    }
    for (int i = 0; i < THREADS; i++)
        thrd_join(threads[i], NULL);
}

static int pass_messages(void *number)
{
    int tag = *(int *)number;
    for (int i = 0; i < ROUNDS; i++) {
        int size = size_classes[(i + tag) % SIZE_CLASSES];
        struct transfer send = start_send(size, next, tag, WORLD);
        receive(size, prev, tag);
        finish_send(&send);
    }
    return 0;
}

static void each_has_its_tag(void)
{
    in_parallel(pass_messages);
}

/* Slot 0 is contended, and the others each have one writer. */
static int access_window(void *number)
{
    int slot = 1 + *(int *)number;
    for (int64_t i = 1, back; i <= ROUNDS; i++) {
        draw(window, next, 0);
        MPI_Put(&i, 1, MPI_INT64_T, counted(next), slot, 1, MPI_INT64_T, window);
        MPI_Win_flush(next, window);
        MPI_Get(&back, 1, MPI_INT64_T, counted(next), slot, 1, MPI_INT64_T, window);
        MPI_Win_flush(next, window);
        CHECK(back == i);
    }
    return 0;
}

static void all_share_a_window(void)
{
    int64_t *memory;

    window = open_counters(1 + THREADS, &memory);
    MPI_Win_lock_all(0, window);
    in_parallel(access_window);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    CHECK(memory[0] == THREADS * ROUNDS);
    free(memory);
}

const struct test_case thread_cases[] = {
    {"threads/each has its tag", each_has_its_tag},
    {"threads/all share a window", all_share_a_window},
    {0},
};
