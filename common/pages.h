/* Giving memory back before it is freed. */
#ifndef COMMON_PAGES_H
#define COMMON_PAGES_H

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* Discards the pages that lie wholly within the bytes. A refusal only leaves them in use. */
static inline void pages_drop(const void *first, int64_t bytes) {
    const int64_t page = sysconf(_SC_PAGESIZE), skipped = (int64_t)(-(uintptr_t)first % page);
    const int64_t whole = (bytes - skipped) / page * page;
    if (whole > 0) madvise((char *)first + skipped, (size_t)whole, MADV_DONTNEED);
}

#endif
