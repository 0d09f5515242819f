/* Descriptors that the program may close and reuse at any time. Each use first checks that the number still names our
 * file. */
#include "runtime/runtime.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* High, so that the program's files get the numbers that they would get without us. Under 64, because growing
 * the descriptor table of a process with two threads stalls it for milliseconds. */
#define FIRST_NUMBER 58

int descriptor_adopt(Descriptor *descriptor, int fd) {
    int moved = fd < FIRST_NUMBER ? fcntl(fd, F_DUPFD_CLOEXEC, FIRST_NUMBER) : fd;
    if (moved != fd) close(fd);
    struct stat status;
    if (moved < 0 || fstat(moved, &status) < 0) {
        if (errno == EINVAL) errno = EMFILE; /* so few are allowed that the program needs them all */
        descriptor->fd = -1;
        return -1;
    }
    *descriptor = (Descriptor){moved, status.st_dev, status.st_ino};
    return 0;
}

bool descriptor_is_ours(const Descriptor *descriptor) {
    struct stat status;
    return descriptor->fd >= 0 && fstat(descriptor->fd, &status) == 0 && status.st_dev == descriptor->device &&
           status.st_ino == descriptor->inode;
}

void descriptor_close(Descriptor *descriptor) {
    if (descriptor_is_ours(descriptor)) close(descriptor->fd);
    descriptor->fd = -1;
}
