/*
 * Small jobs for the checks of the weft command. Each prints what it found.
 *
 *   graph            builds a distributed graph many times, and counts its edges
 *   node             splits the world by node, and shares memory within it
 *   flag             rank 0 polls its own window, until rank 1 has read another and set a flag
 *   ring [FILE]      passes a message round; with a file, holds a window open until that exists,
 *                    and passes another
 *   accept FILE      publishes a port in the file, and serves one other job
 *   connect FILE     is that job
 *   die              the last rank is killed while the others wait for it
 *   survive COUNT    the last rank is killed between reductions of so many integers, and the others
 *                    go on without it (Open MPI's ULFM)
 *   deadlock         rank 0 waits for tag 4242, and rank 1 sends it tag 777
 */
#define _GNU_SOURCE
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

static int rank, ranks, next, prev;

static void fail(const char *condition)
{
    fprintf(stderr, "FAILED on rank %d: %s\n", rank, condition);
    MPI_Abort(WORLD, EXIT_FAILURE);
}

/* The file appears with all of its text. */
static void publish(const char *path, const char *text)
{
    char *draft;
    CHECK(asprintf(&draft, "%s.draft", path) > 0);
    FILE *file = fopen(draft, "w");
    CHECK(file && fputs(text, file) >= 0 && !fclose(file) && !rename(draft, path));
    free(draft);
}

/* Makes progress meanwhile. */
static void await(const char *path)
{
    for (int found; access(path, F_OK); usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, MPI_STATUS_IGNORE);
}

/* MPI tells each rank of its edges by messages, and those to oneself can go astray. */
static void graph(const char *unused)
{
    enum { ROUNDS = 50, DEGREE = 3 };
    int degree = DEGREE, targets[DEGREE] = {next, rank, next}, weights[DEGREE] = {1, 2, 3};
    int right = 0;

    (void)unused;
    for (int round = 0; round < ROUNDS; round++) {
        int incoming, outgoing, weighted;
        MPI_Comm parent, topology;
        /* After some 25 rounds on one parent, Open MPI 4.1 can hang on any transport: the tags of its
         * collectives reach those of the edges. */
        MPI_Comm_dup(WORLD, &parent);
        MPI_Dist_graph_create(parent, 1, &rank, &degree, targets, weights, MPI_INFO_NULL, 0, &topology);
        MPI_Dist_graph_neighbors_count(topology, &incoming, &outgoing, &weighted);
        right += incoming == DEGREE && outgoing == DEGREE;
        MPI_Comm_free(&topology);
        MPI_Comm_free(&parent);
    }
    printf("rank %d: %d graphs of %d are right\n", rank, right, ROUNDS);
}

static void node(const char *unused)
{
    int place, size, unit, *own, *first;
    MPI_Aint length;
    MPI_Comm local;
    MPI_Win window;

    (void)unused;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &local);
    MPI_Comm_rank(local, &place);
    MPI_Comm_size(local, &size);
    MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, local, &own, &window);
    MPI_Win_shared_query(window, 0, &length, &unit, &first);
    MPI_Win_fence(0, window);
    *own = rank;
    MPI_Win_fence(0, window);
    printf("rank %d: %d of %d on the node of rank %d\n", rank, place, size, *first);
    MPI_Win_free(&window);
    MPI_Comm_free(&local);
}

static int64_t read_word(MPI_Win window)
{
    int64_t word;
    MPI_Get(&word, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
    MPI_Win_flush(0, window);
    return word;
}

static void flag(const char *unused)
{
    static int64_t raised, datum = 7;
    MPI_Win flags, data;

    (void)unused;
    MPI_Win_create(&raised, sizeof raised, 1, MPI_INFO_NULL, WORLD, &flags);
    MPI_Win_create(&datum, sizeof datum, 1, MPI_INFO_NULL, WORLD, &data);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, flags);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, data);
    int64_t word = 0;
    if (rank == 1) {
        word = read_word(data);
        MPI_Put(&word, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, flags);
    }
    while (rank == 0 && !word)
        word = read_word(flags);
    MPI_Win_unlock_all(flags);
    MPI_Win_unlock_all(data);
    printf("rank %d: %d\n", rank, (int)word);
    MPI_Win_free(&flags);
    MPI_Win_free(&data);
}

static void pass(void)
{
    int token = rank;
    MPI_Sendrecv_replace(&token, 1, MPI_INT, next, 0, prev, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(token == prev);
}

static void ring(const char *gate)
{
    static long exposed[512];
    MPI_Win window;

    pass();
    if (gate) {
        MPI_Win_create(exposed, sizeof exposed, 1, MPI_INFO_NULL, WORLD, &window);
        if (rank == 0)
            publish("waiting", "");
        await(gate);
        MPI_Win_free(&window);
        for (size_t i = 0; i < sizeof exposed / sizeof *exposed; i++)
            CHECK(exposed[i] == 0);
        pass();
    }
    printf("rank %d: passed\n", rank);
}

static void trade(MPI_Comm *other, const char *word)
{
    char heard[16];
    MPI_Sendrecv(word, strlen(word) + 1, MPI_CHAR, 0, 0, heard, sizeof heard, MPI_CHAR, 0, 0, *other,
                 MPI_STATUS_IGNORE);
    printf("heard %s\n", heard);
    MPI_Comm_disconnect(other);
}

static void accept_job(const char *path)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm other;

    MPI_Open_port(MPI_INFO_NULL, port);
    publish(path, port);
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &other);
    trade(&other, "welcome");
    MPI_Close_port(port);
}

static void connect_job(const char *path)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm other;

    await(path);
    FILE *file = fopen(path, "r");
    CHECK(file && fgets(port, sizeof port, file) && !fclose(file));
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &other);
    trade(&other, "hello");
}

static void die(const char *unused)
{
    (void)unused;
    pass();
    if (rank == ranks - 1)
        raise(SIGKILL);
    MPI_Recv(NULL, 0, MPI_INT, ranks - 1, 1, WORLD, MPI_STATUS_IGNORE);
}

static void survive(const char *count)
{
#ifdef OMPI_HAVE_MPI_EXT_FTMPI
    int *numbers = calloc(atoi(count), sizeof *numbers), error = MPI_SUCCESS, class, left;
    MPI_Comm all, living;

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_dup(WORLD, &all);
    for (int round = 0; error == MPI_SUCCESS; round++) {
        if (round == 3 && rank == ranks - 1)
            raise(SIGKILL);
        error = MPI_Allreduce(MPI_IN_PLACE, numbers, atoi(count), MPI_INT, MPI_MAX, all);
    }
    MPI_Error_class(error, &class);
    CHECK(class == MPIX_ERR_PROC_FAILED || class == MPIX_ERR_REVOKED);
    MPIX_Comm_revoke(all);
    CHECK(MPIX_Comm_shrink(all, &living) == MPI_SUCCESS);
    CHECK(MPI_Allreduce(&(int){1}, &left, 1, MPI_INT, MPI_SUM, living) == MPI_SUCCESS);
    printf("rank %d: %d are left\n", rank, left);
    free(numbers);
#else
    (void)count;
    fail("this MPI has ULFM");
#endif
}

static void deadlock(const char *unused)
{
    char pid[16], path[16];

    (void)unused;
    pass();
    snprintf(pid, sizeof pid, "%d", getpid());
    snprintf(path, sizeof path, "pid%d", rank);
    publish(path, pid);
    if (rank == 0)
        MPI_Recv(pid, sizeof pid, MPI_CHAR, 1, 4242, WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Ssend(pid, sizeof pid, MPI_CHAR, 0, 777, WORLD);
}

static const struct job {
    const char *name;
    void (*run)(const char *argument);
} jobs[] = {
    {"graph", graph},         {"node", node}, {"ring", ring},       {"accept", accept_job},
    {"connect", connect_job}, {"die", die},   {"survive", survive}, {"deadlock", deadlock},
    {"flag", flag},           {0},
};

int main(int argc, char **argv)
{
    const struct job *job = jobs;

    setvbuf(stdout, NULL, _IOLBF, 0);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    next = (rank + 1) % ranks;
    prev = (rank + ranks - 1) % ranks;

    CHECK(argc > 1);
    while (job->name && strcmp(job->name, argv[1]))
        job++;
    CHECK(job->name);
    job->run(argv[2]);
    return MPI_Finalize();
}
