// Preloaded into a program, this fails its file operation number FAIL_AT: with a kill if FAIL_BY is "kill", and else
// as a full disk does. It says so on stderr.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

static int fails(const char *operation) {
    static atomic_int done;
    if (++done != atoi(getenv("FAIL_AT"))) {
        return 0;
    }
    fprintf(stderr, "injected into %s\n", operation);
    if (strcmp(getenv("FAIL_BY"), "kill") == 0) {
        raise(SIGKILL);
    }
    errno = ENOSPC;
    return 1;
}

#define INTERCEPT(type, name, counts, parameters, arguments)   \
    type name parameters {                                     \
        type(*real) parameters = dlsym(RTLD_NEXT, #name);      \
        return (counts) && fails(#name) ? -1 : real arguments; \
    }

INTERCEPT(ssize_t, write, file > 2, (int file, const void *bytes, size_t len), (file, bytes, len))
INTERCEPT(ssize_t, copy_file_range, 1, (int from, off_t *at, int to, off_t *to_at, size_t len, unsigned flags),
          (from, at, to, to_at, len, flags))
INTERCEPT(int, fsync, 1, (int file), (file))
INTERCEPT(int, fdatasync, 1, (int file), (file))
INTERCEPT(int, rename, 1, (const char *from, const char *to), (from, to))
INTERCEPT(int, unlink, 1, (const char *path), (path))
INTERCEPT(int, mkdir, 1, (const char *path, mode_t mode), (path, mode))
INTERCEPT(int, rmdir, 1, (const char *path), (path))
