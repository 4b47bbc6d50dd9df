/*
 * The floor: a libfabric provider that only moves a cache line and matches its tag.
 *
 * Open MPI's layers above libfabric cost more than a short message does, so its own transports are
 * no fair yardstick for a provider. This one shows the time that remains when the provider's share
 * is as small as it can be. It has no long messages, checks, threads, sleep or teardown, and serves
 * only the short patterns of bench.c.
 *
 * weft-bench builds it with -DRANKS=N for one job, and names an empty shared file in FLOOR_RINGS.
 */
#include <fcntl.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_prov.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
    /* An all-to-all of 8 bytes may forward the words of half the ranks in one message. */
    PAYLOAD = RANKS <= 8 ? 32 : 4 * RANKS,
    SLOTS = 256,
    /* The reader publishes its cursor once in this many messages. */
    CURSOR_STEP = SLOTS / 4,
    /* More than bench.c has operations outstanding. */
    COMPLETIONS = 1024,
};

struct message {
    uint64_t tag, data;
    uint32_t len, source;
    char payload[PAYLOAD];
};

/* A slot holds message number `stamp`, counted from 1. */
struct slot {
    _Alignas(64) _Atomic uint64_t stamp;
    struct message message;
};

struct ring {
    struct slot slots[SLOTS];
    _Alignas(128) _Atomic uint64_t consumed;
};

struct receive {
    fi_addr_t source;
    uint64_t tag, ignore;
    void *buffer, *context;
};

/* A receive that waits for its message, or a message that waits for its receive. */
struct waiter {
    TAILQ_ENTRY(waiter) link;
    union {
        struct receive receive;
        struct message message;
    };
};
TAILQ_HEAD(queue, waiter);

static struct queue posted = TAILQ_HEAD_INITIALIZER(posted);
static struct queue unexpected = TAILQ_HEAD_INITIALIZER(unexpected);
static struct waiter *free_waiters;

static struct peer {
    struct ring *to, *from;
    /* Counts of messages. `writable` is how far `written` may go before the ring is full. */
    uint64_t written, writable, consumed;
} peers[RANKS];
static uint64_t own_rank;

static struct fi_cq_tagged_entry completions[COMPLETIONS];
static size_t completions_added, completions_read;

static struct waiter *enqueue(struct queue *queue)
{
    struct waiter *waiter = free_waiters;

    if (waiter)
        free_waiters = TAILQ_NEXT(waiter, link);
    else if (!(waiter = malloc(sizeof *waiter)))
        abort();
    TAILQ_INSERT_TAIL(queue, waiter, link);
    return waiter;
}

static void dequeue(struct queue *queue, struct waiter *waiter)
{
    TAILQ_REMOVE(queue, waiter, link);
    TAILQ_NEXT(waiter, link) = free_waiters;
    free_waiters = waiter;
}

/* The usual size is copied without a call. */
static inline void copy(void *to, const void *from, size_t len)
{
    if (len == sizeof(uint64_t))
        memcpy(to, from, sizeof(uint64_t));
    else if (len > 0)
        memcpy(to, from, len);
}

/* Completes the receive, if the message matches it. */
static inline bool match(const struct receive *receive, const struct message *message)
{
    if ((receive->tag ^ message->tag) & ~receive->ignore)
        return false;
    if (receive->source != message->source && receive->source != FI_ADDR_UNSPEC)
        return false;
    copy(receive->buffer, message->payload, message->len);
    completions[completions_added++ % COMPLETIONS] = (struct fi_cq_tagged_entry){
        .op_context = receive->context,
        .flags = FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA,
        .len = message->len,
        .data = message->data,
        .tag = message->tag,
    };
    return true;
}

/* Returns whether the message took the last posted receive. */
static inline bool arrive(const struct message *message)
{
    struct waiter *waiter;

    TAILQ_FOREACH(waiter, &posted, link) {
        if (match(&waiter->receive, message)) {
            dequeue(&posted, waiter);
            return TAILQ_EMPTY(&posted);
        }
    }
    enqueue(&unexpected)->message = *message;
    return false;
}

/* Once no receive waits, a look at the next slot would only take its line from the writer. */
static inline void poll_ring(struct peer *peer)
{
    for (int batch = 0; batch < CURSOR_STEP; batch++) {
        struct slot *slot = &peer->from->slots[peer->consumed % SLOTS];
        if (atomic_load_explicit(&slot->stamp, memory_order_acquire) != peer->consumed + 1)
            return;
        bool was_last = arrive(&slot->message);
        if (++peer->consumed % CURSOR_STEP == 0)
            atomic_store_explicit(&peer->from->consumed, peer->consumed, memory_order_release);
        if (was_last)
            return;
    }
}

static ssize_t cq_read(struct fid_cq *cq, void *buffer, size_t count)
{
    struct fi_cq_tagged_entry *entries = buffer;
    size_t found = 0;

    if (completions_read == completions_added) {
        for (int rank = 0; rank < RANKS; rank++)
            poll_ring(&peers[rank]);
    }
    for (; found < count && completions_read != completions_added; found++)
        entries[found] = completions[completions_read++ % COMPLETIONS];
    return found > 0 ? (ssize_t)found : -FI_EAGAIN;
}

static ssize_t tagged_recv(struct fid_ep *ep, void *buffer, size_t len, void *desc,
                           fi_addr_t source, uint64_t tag, uint64_t ignore, void *context)
{
    struct receive receive = {source, tag, ignore, buffer, context};
    struct waiter *waiter;

    TAILQ_FOREACH(waiter, &unexpected, link) {
        if (match(&receive, &waiter->message)) {
            dequeue(&unexpected, waiter);
            return 0;
        }
    }
    enqueue(&posted)->receive = receive;
    return 0;
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *buffer, size_t len, uint64_t data,
                             fi_addr_t dest, uint64_t tag)
{
    struct peer *peer = &peers[dest];
    struct slot *slot = &peer->to->slots[peer->written % SLOTS];

    if (len > PAYLOAD)
        return -FI_EMSGSIZE;
    if (peer->written == peer->writable) {
        peer->writable = atomic_load_explicit(&peer->to->consumed, memory_order_acquire) + SLOTS;
        if (peer->written == peer->writable)
            return -FI_EAGAIN;
    }
    slot->message.tag = tag;
    slot->message.data = data;
    slot->message.len = (uint32_t)len;
    slot->message.source = (uint32_t)own_rank;
    copy(slot->message.payload, buffer, len);
    atomic_store_explicit(&slot->stamp, ++peer->written, memory_order_release);
    return 0;
}

static ssize_t tagged_send(struct fid_ep *ep, const void *buffer, size_t len, void *desc,
                           uint64_t data, fi_addr_t dest, uint64_t tag, void *context)
{
    ssize_t error = tagged_inject(ep, buffer, len, data, dest, tag);

    if (!error) {
        completions[completions_added++ % COMPLETIONS] =
            (struct fi_cq_tagged_entry){.op_context = context, .flags = FI_TAGGED | FI_SEND};
    }
    return error;
}

/* The control path. There is one object of each kind, and an address is a rank. */

static int do_close(struct fid *fid) { return 0; }
static int do_bind(struct fid *fid, struct fid *other, uint64_t flags) { return 0; }
static int do_control(struct fid *fid, int command, void *argument) { return 0; }

static struct fi_ops fid_ops = {sizeof fid_ops, do_close, do_bind, do_control};

static int get_name(fid_t fid, void *name, size_t *len)
{
    bool fits = *len >= sizeof own_rank;

    if (fits)
        memcpy(name, &own_rank, sizeof own_rank);
    *len = sizeof own_rank;
    return fits ? 0 : -FI_ETOOSMALL;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out,
                         void *context)
{
    static struct fi_ops_cm cm = {sizeof cm, .getname = get_name};
    static struct fi_ops_tagged tagged = {
        sizeof tagged, .recv = tagged_recv, .senddata = tagged_send, .injectdata = tagged_inject,
    };
    static struct fid_ep ep = {{FI_CLASS_EP, .ops = &fid_ops}, .cm = &cm, .tagged = &tagged};

    size_t bytes = sizeof(struct ring[RANKS][RANKS]);
    int file = open(getenv("FLOOR_RINGS"), O_RDWR);
    if (file < 0 || ftruncate(file, (off_t)bytes) != 0)
        return -errno;
    struct ring(*rings)[RANKS] = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (rings == MAP_FAILED)
        return -errno;

    own_rank = strtoull(getenv("OMPI_COMM_WORLD_RANK"), NULL, 10);
    for (int rank = 0; rank < RANKS; rank++)
        peers[rank] = (struct peer){.to = &rings[rank][own_rank], .from = &rings[own_rank][rank]};
    *out = &ep;
    return 0;
}

static int av_insert(struct fid_av *av, const void *names, size_t count, fi_addr_t *addresses,
                     uint64_t flags, void *context)
{
    memcpy(addresses, names, count * sizeof *addresses);
    return (int)count;
}

static int av_remove(struct fid_av *av, fi_addr_t *addresses, size_t count, uint64_t flags)
{
    return 0;
}

static int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out,
                   void *context)
{
    static struct fi_ops_av ops = {sizeof ops, .insert = av_insert, .remove = av_remove};
    static struct fid_av av = {{FI_CLASS_AV, .ops = &fid_ops}, &ops};

    *out = &av;
    return 0;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out,
                   void *context)
{
    static struct fi_ops_cq ops = {sizeof ops, .read = cq_read};
    static struct fid_cq cq = {{FI_CLASS_CQ, .ops = &fid_ops}, &ops};

    *out = &cq;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out,
                       void *context)
{
    static struct fi_ops_domain ops = {
        sizeof ops, .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint,
    };
    static struct fid_domain domain = {{FI_CLASS_DOMAIN, .ops = &fid_ops}, &ops};

    *out = &domain;
    return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context)
{
    static struct fi_ops_fabric ops = {sizeof ops, .domain = open_domain};
    static struct fid_fabric fabric = {{FI_CLASS_FABRIC, .ops = &fid_ops}, &ops};

    *out = &fabric;
    return 0;
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **out)
{
    if (!hints || !(hints->caps & FI_TAGGED) || hints->caps & (FI_RMA | FI_HMEM))
        return -FI_ENODATA;

    struct fi_info *info = *out = fi_allocinfo();
    if (!info)
        return -FI_ENOMEM;
    info->caps = hints->caps;
    info->tx_attr->inject_size = PAYLOAD;
    info->ep_attr->type = FI_EP_RDM;
    info->ep_attr->max_msg_size = PAYLOAD;
    info->ep_attr->mem_tag_format = UINT64_MAX;
    info->domain_attr->name = strdup("floor");
    info->domain_attr->threading = FI_THREAD_DOMAIN;
    info->domain_attr->cq_data_size = sizeof(uint64_t);
    info->fabric_attr->name = strdup("floor");
    return 0;
}

struct fi_provider *fi_prov_ini(void)
{
    static struct fi_provider provider = {
        .name = "floor", .getinfo = get_info, .fabric = open_fabric,
    };

    /* libfabric skips a provider that is older than the program, and the headers may be. */
    provider.fi_version = fi_version();
    return &provider;
}
