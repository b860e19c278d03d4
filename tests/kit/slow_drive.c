// A FUSE file system that shows a folder, and takes its time over each file.
//
//   slow_drive FOLDER MOUNT_POINT MILLISECONDS opens|reads
//
// With `opens` each open waits, and nothing of a file is kept from one open to the next. With
// `reads` the first read of a file waits, and the kernel keeps what was read. It unmounts at the
// end of its standard input. The attribute user.counts tells its opens, the most waits that were
// under way at once, and the files that are open now.
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int folder, wait_us, has_cache;
static _Atomic int opens, waiting, most_waiting, open_now;

static const char* inside(const char* path) { return path[1] ? path + 1 : "."; }
static int checked(long result) { return result < 0 ? -errno : (int)result; }

static void take_time(void) {
  const int now = ++waiting;
  if (now > most_waiting) most_waiting = now;
  usleep(wait_us);
  --waiting;
}

static void* start(struct fuse_conn_info* connection, struct fuse_config* config) {
  connection->max_background = connection->congestion_threshold = 128;
  connection->want |= connection->capable & FUSE_CAP_SPLICE_WRITE;
  config->kernel_cache = has_cache;
  config->use_ino = config->hard_remove = 1;
  return NULL;
}

static int look(const char* path, struct stat* status, struct fuse_file_info* file) {
  return checked(file ? fstat(file->fh, status) : fstatat(folder, inside(path), status, 0));
}

static int list(const char* path, void* buffer, fuse_fill_dir_t add, off_t offset,
                struct fuse_file_info* file, enum fuse_readdir_flags flags) {
  DIR* entries = fdopendir(openat(folder, inside(path), O_RDONLY));
  if (!entries) return -errno;
  for (struct dirent* entry; (entry = readdir(entries));) add(buffer, entry->d_name, NULL, 0, 0);
  return closedir(entries);
}

static int open_file(const char* path, struct fuse_file_info* file) {
  ++opens;
  if (!has_cache) take_time();
  const int descriptor = checked(openat(folder, inside(path), O_RDONLY));
  if (descriptor < 0) return descriptor;
  file->fh = descriptor;
  ++open_now;
  return 0;
}

// The kernel moves the bytes, so that the mount takes little of the CPUs that it shares.
static int read_file(const char* path, struct fuse_bufvec** into, size_t size, off_t offset,
                     struct fuse_file_info* file) {
  if (has_cache && offset == 0) take_time();
  *(*into = malloc(sizeof **into)) = FUSE_BUFVEC_INIT(size);
  (*into)->buf[0] =
      (struct fuse_buf){size, FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK, NULL, file->fh, offset};
  return 0;
}

static int close_file(const char* path, struct fuse_file_info* file) {
  --open_now;
  return close(file->fh);
}

static int move(const char* from, const char* to, unsigned flags) {
  return checked(renameat(folder, inside(from), folder, inside(to)));
}

static int counts(const char* path, const char* name, char* into, size_t size) {
  if (strcmp(name, "user.counts")) return -ENODATA;
  return snprintf(into, size, "%d %d %d", opens, most_waiting, open_now);
}

static void* await_end(void* main_thread) {
  while (getchar() != EOF) continue;
  pthread_kill(*(pthread_t*)main_thread, SIGTERM);
  return NULL;
}

int main(int count, char** words) {
  static const struct fuse_operations operations = {.init = start,
                                                    .getattr = look,
                                                    .readdir = list,
                                                    .open = open_file,
                                                    .read_buf = read_file,
                                                    .release = close_file,
                                                    .rename = move,
                                                    .getxattr = counts};
  static pthread_t self, watcher;
  if (count != 5 || (folder = open(words[1], O_RDONLY)) < 0) return 2;
  wait_us = atoi(words[3]) * 1000;
  has_cache = !strcmp(words[4], "reads");
  self = pthread_self();
  pthread_create(&watcher, NULL, await_end, &self);
  char* options[] = {words[0], words[2], "-f", "-o", "max_threads=256,auto_unmount", NULL};
  return fuse_main(5, options, &operations, NULL);
}
