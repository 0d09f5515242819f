/* Descriptors that the program may close and reuse at any time. Each use first checks that the number still names our
 * file. */
#include "runtime/runtime.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* High, so that the program's files get the numbers that they would get without us. Under 64, because growing
 * the descriptor table of a process with two threads stalls it for milliseconds. */
#define FIRST_NUMBER 58

/* We make each one non-blocking and close-on-exec. What dup2 puts in its place is not the second, as a rule. */
static bool looks_like_ours(int fd) { return fcntl(fd, F_GETFD) == FD_CLOEXEC && fcntl(fd, F_GETFL) & O_NONBLOCK; }

/* Another thread of the program's can replace the new descriptor at any step. What it put there is left alone. */
int descriptor_adopt(Descriptor *descriptor, int fd) {
    struct stat status;
    descriptor->fd = -1;
    if (fstat(fd, &status) < 0 || !looks_like_ours(fd)) return errno = EBUSY, -1;
    Descriptor made = {fd, status.st_dev, status.st_ino}, moved = made;
    if (fd < FIRST_NUMBER) {
        moved.fd = fcntl(fd, F_DUPFD_CLOEXEC, FIRST_NUMBER);
        int code = errno == EINVAL ? EMFILE : errno; /* so few are allowed that the program needs them all */
        bool was_replaced = !descriptor_is_ours(&made);
        descriptor_close(&made);
        if (moved.fd < 0) return errno = code, -1;
        if (was_replaced) return close(moved.fd), errno = EBUSY, -1;
    }
    *descriptor = moved;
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
