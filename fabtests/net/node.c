/*
 * One endpoint, which follows the steps in its arguments and fails at the first surprise.
 * A HOST is an IP address, where a node listens on port 7000, or on NODE_PORT.
 *
 *   send HOST COUNT SIZE      posts sends
 *   deliver HOST COUNT SIZE   the same, with FI_DELIVERY_COMPLETE
 *   inject HOST COUNT SIZE    injects, and tries again for as long as that is refused
 *   pace MS                   from now on, lets so long pass between those tries
 *   flood HOST SIZE           injects until that is refused
 *   tally HOST WORD           writes to that file how many sends and injects have succeeded
 *   write HOST COUNT SIZE     writes to the start of the region whose key is 0
 *   recv HOST COUNT SIZE      posts directed receives, which check their bytes and their order
 *   expect HOST RESULT        all that is posted for HOST ends so: ok, or an errno such as ETIMEDOUT
 *   within MS                 no more has passed since the last `run`; prints the time
 *   poll MS                   makes progress
 *   say WORD                  makes a file of that name
 *   hear WORD                 makes progress until that file exists
 *   doze WORD                 waits for it with no progress
 *   run COMMAND               runs a shell command
 *   stop                      stops this process
 *   close                     closes the endpoint, which otherwise follows the last step
 *
 * A COUNT may be the WORD of a tally.
 */
#define _GNU_SOURCE
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_PEERS 16
#define HANG_MS 60000

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

struct peer {
    const char *host;
    fi_addr_t addr;
    size_t sends, receives, pending, succeeded, injected;
    int error;
};

struct operation {
    struct peer *peer;
    size_t number, size;
    unsigned char bytes[];
};

static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct peer peers[MAX_PEERS];
static char **next;
static const char *step = "open";
static long started, ran, pace;

static void fail(const char *what)
{
    fprintf(stderr, "FAILED in step `%s`: %s\n", step, what);
    exit(EXIT_FAILURE);
}

static long now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static const char *word(void)
{
    CHECK(*next);
    return *next++;
}

static struct peer *find_peer(const char *host)
{
    const char *port = getenv("NODE_PORT") ? getenv("NODE_PORT") : "7000";
    struct peer *peer = peers;
    while (peer->host && strcmp(peer->host, host))
        CHECK(++peer < peers + MAX_PEERS);
    if (!peer->host)
        CHECK(fi_av_insertsvc(av, peer->host = host, port, &peer->addr, 0, NULL) == 1);
    return peer;
}

static unsigned char pattern(size_t number, size_t at)
{
    return (number + at) % 251 + (number >> 8);
}

static void progress(void)
{
    struct fi_cq_msg_entry done;
    struct fi_cq_err_entry failed = {0};
    struct operation *op;

    CHECK(now_ms() - started < HANG_MS);
    ssize_t count = fi_cq_sread(cq, &done, 1, NULL, 10);
    if (count == -FI_EAGAIN || count == -FI_EINTR)
        return;
    if (count == 1) {
        op = done.op_context;
        CHECK(!(done.flags & FI_RECV) || done.len == op->size);
        for (size_t at = 0; at < op->size; at++)
            CHECK(op->bytes[at] == pattern(op->number, at));
        op->peer->succeeded++;
    } else {
        CHECK(fi_cq_readerr(cq, &failed, 0) == 1);
        op = failed.op_context;
        CHECK(!op->peer->error || op->peer->error == failed.err);
        op->peer->error = failed.err;
    }
    op->peer->pending--;
    free(op);
}

static size_t read_count(void)
{
    const char *text = word();
    size_t count;
    if (sscanf(text, "%zu", &count) != 1) {
        FILE *file = fopen(text, "r");
        CHECK(file && fscanf(file, "%zu", &count) == 1 && count > 0 && !fclose(file));
    }
    return count;
}

/* Returns whether the peer's next message was accepted. */
static int try_inject(struct peer *peer, size_t size)
{
    unsigned char bytes[size];
    for (size_t at = 0; at < size; at++)
        bytes[at] = pattern(peer->sends, at);
    ssize_t result = fi_inject(ep, bytes, size, peer->addr);
    CHECK((!result || result == -FI_EAGAIN) && now_ms() - started < HANG_MS);
    peer->sends += !result;
    peer->injected += !result;
    return !result;
}

static void inject(void)
{
    struct peer *peer = find_peer(word());
    for (size_t count = read_count(), size = atol(word()); count; count--) {
        while (!try_inject(peer, size))
            usleep(100 + 1000 * pace);
    }
}

static void flood(void)
{
    struct peer *peer = find_peer(word());
    for (size_t size = atol(word()); try_inject(peer, size);)
        ;
}

static void tally(void)
{
    struct peer *peer = find_peer(word());
    FILE *file = fopen(word(), "w");
    CHECK(file && fprintf(file, "%zu", peer->succeeded + peer->injected) > 0 && !fclose(file));
}

static void post(uint64_t flags)
{
    struct peer *peer = find_peer(word());
    size_t count = read_count(), size = atol(word());
    while (count--) {
        struct operation *op = calloc(1, sizeof *op + size);
        CHECK(op);
        *op = (struct operation){peer, flags & FI_RECV ? peer->receives++ : peer->sends++, size};
        for (size_t at = 0; !(flags & FI_RECV) && at < size; at++)
            op->bytes[at] = pattern(op->number, at);

        struct iovec iov = {op->bytes, size};
        struct fi_msg msg = {.msg_iov = &iov, .iov_count = 1, .addr = peer->addr, .context = op};
        if (flags & FI_WRITE)
            CHECK(fi_write(ep, op->bytes, size, NULL, peer->addr, 0, 0, op) == 0);
        else
            CHECK((flags & FI_RECV ? fi_recvmsg(ep, &msg, 0) : fi_sendmsg(ep, &msg, flags)) == 0);
        peer->pending++;
    }
}

static void expect(void)
{
    struct peer *peer = find_peer(word());
    while (peer->pending)
        progress();
    const char *result = peer->error ? strerrorname_np(peer->error) : "ok";
    if (!result || strcmp(result, word()))
        fail(fi_strerror(peer->error));
    CHECK(!peer->error != !peer->succeeded);
    peer->error = peer->succeeded = 0;
}

static void await(void (*meanwhile)(void))
{
    for (const char *file = word(); access(file, F_OK); meanwhile())
        CHECK(now_ms() - started < HANG_MS);
}

static void nap(void)
{
    usleep(5000);
}

static int is(const char *name)
{
    return !strcmp(step, name);
}

static void take_step(void)
{
    step = word();
    started = now_ms();
    if (is("send")) {
        post(0);
    } else if (is("deliver")) {
        post(FI_DELIVERY_COMPLETE);
    } else if (is("inject")) {
        inject();
    } else if (is("pace")) {
        pace = atol(word());
    } else if (is("flood")) {
        flood();
    } else if (is("tally")) {
        tally();
    } else if (is("close")) {
        CHECK(!fi_close(&ep->fid));
        ep = NULL;
    } else if (is("write")) {
        post(FI_WRITE);
    } else if (is("recv")) {
        post(FI_RECV);
    } else if (is("expect")) {
        expect();
    } else if (is("within")) {
        printf(" (%ld ms)", started - ran);
        CHECK(started - ran <= atol(word()));
    } else if (is("poll")) {
        for (long end = started + atol(word()); now_ms() < end;)
            progress();
    } else if (is("say")) {
        FILE *file = fopen(word(), "w");
        CHECK(file && !fclose(file));
    } else if (is("hear")) {
        await(progress);
    } else if (is("doze")) {
        await(nap);
    } else if (is("run")) {
        CHECK(system(word()) == 0);
        ran = now_ms();
    } else {
        CHECK(is("stop") && !raise(SIGSTOP));
    }
}

int main(int argc, char **argv)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_UNSPEC};

    CHECK(argc > 1 && hints);
    hints->caps = FI_MSG | FI_RMA | FI_DIRECTED_RECV;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("weft");
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    CHECK(!fi_av_open(domain, &av_attr, &av, NULL) && !fi_cq_open(domain, &cq_attr, &cq, NULL));
    CHECK(!fi_endpoint(domain, info, &ep, NULL) && !fi_ep_bind(ep, &av->fid, 0));
    CHECK(!fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(ep));

    for (next = argv + 1; *next;)
        take_step();

    step = "close";
    CHECK(!ep || !fi_close(&ep->fid));
    struct fid *objects[] = {&cq->fid, &av->fid, &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
        CHECK(!fi_close(objects[i]));
    return EXIT_SUCCESS;
}
