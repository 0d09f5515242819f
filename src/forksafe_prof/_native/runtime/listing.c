/* Lists a folder all at once, so that its descriptor is open for as short a time as can be. No GIL is needed.
 *
 * A file that a rename replaces between two reads can be missing from both. The kernel holds renames off during one
 * read, so a listing that outgrows its buffer begins again with a larger one. */
#include "runtime/runtime.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BLOCK_BYTES 4096

int listing_read(void *argument) {
    FolderListing *listing = argument;
    int fd = open(listing->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC), code = 0;
    if (fd < 0) return errno;
    size_t capacity = 0;
    for (long got = 1; got > 0; listing->size += (size_t)Py_MAX(got, 0)) {
        char *entries = listing->entries;
        if (capacity - listing->size < BLOCK_BYTES) {
            entries = realloc(entries, capacity = 4 * capacity + 4 * BLOCK_BYTES);
            if (listing->size && lseek(fd, 0, SEEK_SET) == 0) listing->size = 0;
        }
        if (entries) listing->entries = entries;
        got = entries ? syscall(SYS_getdents64, fd, entries + listing->size, capacity - listing->size) : -1;
        if (got < 0) code = errno;
    }
    close(fd);
    return code;
}

char *listing_next(FolderListing *listing) {
    while (listing->offset < listing->size) {
        char *entry = listing->entries + listing->offset, *name = entry + offsetof(struct dirent64, d_name);
        listing->offset += ((struct dirent64 *)entry)->d_reclen;
        if (name[0] != '.') return name;
    }
    return NULL;
}
