/*
 * A wire on which a packet takes time. Over loopback or veth it takes none, so that a connect ends
 * inside its system call, and an ACK is back before the send returns.
 *
 * usage: wire MICROSECONDS DEVICE DEVICE   makes two Ethernet devices, with the wire between them
 *        wire MICROSECONDS DEVICE          makes one IP device, which gets back what it sends
 *
 * It returns once the devices exist, and leaves a process that carries their packets.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define MAX_PACKET 65536
#define SECOND 1000000000L

struct packet {
    struct packet *next;
    long due;
    int to;
    size_t size;
    char bytes[];
};

/* All take equally long, so the oldest is due first. */
static struct packet *oldest, **end = &oldest;

static void fail(const char *what)
{
    perror(what);
    exit(EXIT_FAILURE);
}

static long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static int make_device(const char *name, short kind)
{
    struct ifreq request = {.ifr_flags = kind | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request))
        fail("/dev/net/tun");
    return fd;
}

static void take(int from, int to, long delay)
{
    static char bytes[MAX_PACKET];
    for (ssize_t size; (size = read(from, bytes, sizeof bytes)) > 0;) {
        struct packet *packet = malloc(sizeof *packet + size);
        if (!packet)
            fail("malloc");
        *packet = (struct packet){NULL, now_ns() + delay, to, size};
        memcpy(packet->bytes, bytes, size);
        *end = packet;
        end = &packet->next;
    }
}

/* Delivers the packets that are due. Returns the time until the next is, if there is one. */
static struct timespec *deliver(void)
{
    static struct timespec wait;
    while (oldest) {
        struct packet *packet = oldest;
        long left = packet->due - now_ns();
        if (left > 0) {
            wait = (struct timespec){left / SECOND, left % SECOND};
            return &wait;
        }
        /* A device that is down refuses it, and then it is lost as on any wire. */
        ssize_t written = write(packet->to, packet->bytes, packet->size);
        (void)written;
        oldest = packet->next;
        free(packet);
    }
    end = &oldest;
    return NULL;
}

int main(int argc, char **argv)
{
    struct pollfd devices[2];
    int count = argc - 2;

    if (count != 1 && count != 2) {
        fputs("usage: wire MICROSECONDS DEVICE [DEVICE]\n", stderr);
        return EXIT_FAILURE;
    }
    long delay = atol(argv[1]) * 1000;
    for (int n = 0; n < count; n++)
        devices[n] = (struct pollfd){make_device(argv[2 + n], count == 1 ? IFF_TUN : IFF_TAP), POLLIN, 0};
    if (daemon(0, 0))
        fail("daemon");
    /* Processes that poll would otherwise hold up each packet for a time slice. This takes root. */
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1});

    while (ppoll(devices, count, deliver(), NULL) >= 0) {
        for (int n = 0; n < count; n++) {
            if (devices[n].revents & POLLERR)
                return EXIT_SUCCESS;
            take(devices[n].fd, devices[count - 1 - n].fd, delay);
        }
    }
    return EXIT_FAILURE;
}
