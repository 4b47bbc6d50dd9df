/*
 * Slows the clock of a program that runs under callgrind. weft-bench builds and preloads it.
 *
 * Callgrind runs code some fifty times slower. A provider that does housekeeping by the clock would
 * do fifty times as much for each message, and that would be counted. With the clock slowed too,
 * housekeeping has about its usual share.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SLOWDOWN = 50, NANOSECONDS = 1000000000 };

int clock_gettime(clockid_t clock, struct timespec *time)
{
    int result = (int)syscall(SYS_clock_gettime, clock, time);

    if (result == 0 && clock == CLOCK_MONOTONIC) {
        int64_t slowed = ((int64_t)time->tv_sec * NANOSECONDS + time->tv_nsec) / SLOWDOWN;
        *time = (struct timespec){slowed / NANOSECONDS, slowed % NANOSECONDS};
    }
    return result;
}
