/*
 * Preloaded into the suite, this mixes the links: of the processes that a case starts, every other
 * one has only TCP, and the rest have the default. So one endpoint serves peers on both.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>

static char both[] = "FI_WEFT_LINKS=shm,tcp", tcp[] = "FI_WEFT_LINKS=tcp";
static const char *ours;
static unsigned depth, children;

static void in_parent(void)
{
    children++;
}

static void in_child(void)
{
    /* A case that has chosen its links keeps them. */
    if (getenv("FI_WEFT_LINKS") == ours) {
        putenv(++depth > 1 && children % 2 == 0 ? tcp : both);
        ours = getenv("FI_WEFT_LINKS");
    }
    children = 0;
}

__attribute__((constructor)) static void start(void)
{
    /* The runner then expects TCP, by which a case reaches its first child. */
    putenv(tcp);
    ours = getenv("FI_WEFT_LINKS");
    pthread_atfork(NULL, in_parent, in_child);
}
