// Preloaded, it counts what a process and its forks ask of the files in $COUNTED_FOLDER.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

long readlink(const char*, char*, size_t);

enum { kStats, kBytes };
long* counts;

__attribute__((constructor)) static void share(void) {
  counts = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static void count_path(const char* path, int what, long amount) {
  const char* folder = getenv("COUNTED_FOLDER");
  if (counts && folder && path && amount > 0 && !strncmp(path, folder, strlen(folder))) {
    __atomic_fetch_add(&counts[what], amount, __ATOMIC_RELAXED);
  }
}

static void count_open(long descriptor, int what, long amount) {
  char link[40], path[1024] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", (int)descriptor);
  if (readlink(link, path, sizeof path - 1) > 0) count_path(path, what, amount);
}

// Each of these takes at most five words, so one signature serves for all.
#define COUNT(type, name, how)                                \
  type name(long a, long b, long c, long d, long e) {         \
    static type (*real)(long, long, long, long, long);        \
    if (!real) real = dlsym(RTLD_NEXT, #name);                \
    const type result = real(a, b, c, d, e);                  \
    if (result >= 0) how;                                     \
    return result;                                            \
  }

COUNT(int, stat, count_path((char*)a, kStats, 1))
COUNT(int, stat64, count_path((char*)a, kStats, 1))
COUNT(int, lstat, count_path((char*)a, kStats, 1))
COUNT(int, lstat64, count_path((char*)a, kStats, 1))
COUNT(int, fstat, count_open(a, kStats, 1))
COUNT(int, fstat64, count_open(a, kStats, 1))
COUNT(long, read, count_open(a, kBytes, result))
COUNT(long, pread, count_open(a, kBytes, result))
COUNT(long, pread64, count_open(a, kBytes, result))
COUNT(long, preadv, count_open(a, kBytes, result))
COUNT(long, preadv64, count_open(a, kBytes, result))
COUNT(long, preadv2, count_open(a, kBytes, result))
COUNT(long, preadv64v2, count_open(a, kBytes, result))
