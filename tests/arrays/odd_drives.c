// Preloaded, it gives the files in folders with certain names the stamps of odd drives.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int disguised(int result, const char* path, struct stat* status) {
  static _Atomic unsigned long looks;
  if (result != 0) return result;
  if (strstr(path, "/no-inodes/")) {  // And all its files were written long ago, at once.
    status->st_dev = 9001;
    status->st_ino = 0;
    status->st_mtim = status->st_ctim = (struct timespec){1000000000, 0};
  } else if (strstr(path, "/varying-inodes/")) {
    status->st_dev = 9002;
    status->st_ino = ++looks;
  } else if (strstr(path, "/equal-stamps/")) {
    status->st_mtim = status->st_ctim = (struct timespec){1000000000, 0};
  } else if (strstr(path, "/whole-seconds/")) {
    status->st_dev = 9003;
    status->st_mtim.tv_nsec = status->st_ctim.tv_nsec = 0;
  } else if (strstr(path, "/hundredths/")) {
    status->st_mtim.tv_nsec -= status->st_mtim.tv_nsec % 10000000;
    status->st_ctim.tv_nsec -= status->st_ctim.tv_nsec % 10000000;
  }
  return result;
}

#define DISGUISE(by_path, by_descriptor, Status)                            \
  int by_path(const char* path, Status* status) {                           \
    int (*real)(const char*, Status*) = dlsym(RTLD_NEXT, #by_path);         \
    return disguised(real(path, status), path, (struct stat*)status);       \
  }                                                                         \
  int by_descriptor(int descriptor, Status* status) {                       \
    int (*real)(int, Status*) = dlsym(RTLD_NEXT, #by_descriptor);           \
    char link[64], path[4096] = {0};                                        \
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);            \
    if (readlink(link, path, sizeof path - 1) < 0) path[0] = 0;             \
    return disguised(real(descriptor, status), path, (struct stat*)status); \
  }

DISGUISE(stat, fstat, struct stat)
DISGUISE(stat64, fstat64, struct stat64)
