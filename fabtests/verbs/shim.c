/*
 * Preloaded in the guest, this makes Soft-RoCE behave as other devices and fabrics do, by the words
 * in FABTESTS_DEVICE. A case may change them at any time.
 *
 *   no-srq   the device has no shared receive queue, and cannot resize a CQ
 *   cramped  its shared receive queue holds 150 buffers
 *   lossy    a fifth of the datagrams is lost
 *   mute     all of them are
 *   garbled  a process's first three are cut short, altered and too long, in turn
 *   narrow   a connected QP fails at a send of more than 256 bytes, as on a path with a small MTU
 *   trace    each route is printed
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

/* Every device of the guest has the same driver. */
static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int is(const char *word)
{
    const char *words = getenv("FABTESTS_DEVICE");
    return words && strstr(words, word);
}

static int is_lost(void)
{
    unsigned char dice;
    return is("mute") || (is("lossy") && getrandom(&dice, 1, 0) == 1 && dice <= 255 / 5);
}

static void garble(struct ibv_sge *datagram)
{
    static unsigned count;
    switch (count++) {
    case 0:
        datagram->length /= 2;
        break;
    case 1:
        ((char *)datagram->addr)[datagram->length / 2] ^= 1;
        break;
    case 2:
        datagram->length = 1000;
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    if (qp->qp_type == IBV_QPT_UD) {
        /* The device drops what has the wrong queue key, and the send completes as ever. */
        request->wr.ud.remote_qkey ^= is_lost();
        if (is("garbled"))
            garble(request->sg_list);
    } else if (request->num_sge > 0 && request->sg_list->length > 256 && is("narrow")) {
        ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    }
    return real_post_send(qp, request, refused);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context) {
        real_post_send = context->ops.post_send;
        context->ops.post_send = post_send;
    }
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
    int status = REAL(ibv_query_device)(context, limits);
    if (is("cramped"))
        limits->max_srq_wr = 150;
    return status;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attributes)
{
    errno = EOPNOTSUPP;
    return is("no-srq") ? NULL : REAL(ibv_create_srq)(pd, attributes);
}

int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
    return is("no-srq") ? EOPNOTSUPP : REAL(ibv_resize_cq)(cq, entries);
}

static void trace(const char *kind, const struct ibv_ah_attr *route)
{
    if (is("trace"))
        fprintf(stderr, "route %s: level %d, class %d\n", kind, route->sl, route->grh.traffic_class);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *route)
{
    trace("UD", route);
    return REAL(ibv_create_ah)(pd, route);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    if (mask & IBV_QP_AV)
        trace("RC", &attributes->ah_attr);
    return REAL(ibv_modify_qp)(qp, attributes, mask);
}
