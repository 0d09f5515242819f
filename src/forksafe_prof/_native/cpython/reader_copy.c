/* Copies memory through the kernel, so that a bad address is an error and not a crash.
 *
 * process_vm_readv works on any process, but a seccomp filter may kill its caller. A process can also read itself by
 * writing from the address into a pipe. That way pins no pages, so the pieces of one copy are read tens of nanoseconds
 * apart and not hundreds, and it is preferred. But a pipe in the program's own table of descriptors takes numbers that
 * the program would have had, so there it is the last resort, and lasts for one call. */
#include "cpython/reader_parts.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE_COST_NS 2000
#define KEPT_COPY_COST_NS 20

/* Asked each time, since the program can install a filter for all its threads at any moment. */
bool reader_is_filtered(void) { return prctl(PR_GET_SECCOMP, 0, 0, 0, 0) > 0; }

static void open_pipe(Copier *copier) {
    if (!copier->has_pipe) copier->has_pipe = small_pipe(copier->pipe, CHUNK_BYTES);
    copier->way = BY_PIPE;
    copier->fault = copier->has_pipe ? NULL : "it has no file descriptors left to read its own memory with";
}

void copier_begin(Copier *copier) {
    if (copier->way == DIRECTLY) return;
    copier->way = BY_SYSTEM_CALL;
    copier->fault = NULL;
    if (copier->is_own && (copier->keeps_descriptors || copier->call_is_refused || reader_is_filtered()))
        open_pipe(copier);
}

void copier_close(Copier *copier) {
    if (copier->has_pipe) close(copier->pipe[0]), close(copier->pipe[1]);
    copier->has_pipe = copier->pipe_is_widened = false;
}

void copier_keep_pages(Copier *copier, Pages *pages) {
    pages->cost_ns = pages->count = pages->last = 0;
    copier->pages = pages;
}

void copier_end(Copier *copier) {
    copier->pages = NULL;
    if (!copier->keeps_descriptors) copier_close(copier);
}

/* Pieces that do not fit in the pipe together are copied microseconds apart. But its pages count against the user's
 * quota, so it grows only for a stack that fills a chunk. */
static void widen_pipe_for(Copier *copier, const struct iovec *from, int count) {
    size_t size = 0;
    for (int i = 0; i < count; i++) size += from[i].iov_len;
    if (size <= CHUNK_BYTES || !copier->has_pipe || copier->pipe_is_widened) return;
    fcntl(copier->pipe[1], F_SETPIPE_SZ, 2 * CHUNK_BYTES);
    copier->pipe_is_widened = true;
}

static ssize_t through_pipe(Copier *copier, const struct iovec *to, const struct iovec *from, int count) {
    widen_pipe_for(copier, from, count);
    /* Not libc's writev: a sanitizer wraps that, and aborts when the source has been freed, as ours may have been. */
    ssize_t size = copier->has_pipe ? syscall(SYS_writev, copier->pipe[1], from, count) : -1;
    if (size <= 0 || readv(copier->pipe[0], to, count) == size) return size;
    copier_close(copier); /* what is left in it would be taken for the next copy */
    return -1;
}

/* Returns how many bytes were copied. It stops at a bad address or some way before it, and when the pipe is full. */
static size_t transfer(Copier *copier, const struct iovec *to, const struct iovec *from, int count) {
    if (copier->way == BY_SYSTEM_CALL) {
        /* A process's first thread may have ended, and the pid then names no memory. */
        ssize_t size = process_vm_readv(copier->is_own ? copier->caller : copier->pid, to, count, from, count, 0);
        if (size >= 0 || errno == EFAULT || errno == ENOMEM) return (size_t)Py_MAX(size, 0);
        if (!copier->is_own) {
            copier->fault = errno == ESRCH ? "it has ended" : "the system does not let us read its memory";
            return 0;
        }
        copier->call_is_refused = true;
        open_pipe(copier);
    }
    ssize_t size = through_pipe(copier, to, from, count);
    return (size_t)Py_MAX(size, 0);
}

static bool copy_now(Copier *copier, void *to, uintptr_t from, size_t size) {
    for (size_t done = 0, more; done < size; done += more) {
        struct iovec target = {(char *)to + done, size - done}, source = {(void *)(from + done), size - done};
        if (!(more = transfer(copier, &target, &source, 1))) return false;
    }
    return true;
}

static size_t longest_unused(const Pages *pages) {
    size_t found = 0;
    for (size_t i = 1; i < KEPT_PAGES; i++) {
        if (pages->all[i].used_at < pages->all[found].used_at) found = i;
    }
    return found;
}

/* NULL if it cannot be read. */
static const char *kept_page(Copier *copier, uintptr_t address) {
    Pages *pages = copier->pages;
    size_t at = pages->last;
    if (!pages->count || pages->all[at].address != address) {
        for (at = 0; at < pages->count && pages->all[at].address != address;) at++;
    }
    if (at == pages->count) {
        at = at < KEPT_PAGES ? pages->count++ : longest_unused(pages);
        pages->all[at].address = address;
        pages->all[at].is_copied = copy_now(copier, pages->bytes[at], address, PAGE_BYTES);
        pages->cost_ns += PAGE_COST_NS;
    }
    pages->all[pages->last = at].used_at = pages->cost_ns += KEPT_COPY_COST_NS;
    return pages->all[at].is_copied ? pages->bytes[at] : NULL;
}

bool copy_bytes(Copier *copier, void *to, uintptr_t from, size_t size) {
    if (from < 4096) return false; /* a field of NULL */
    if (copier->way == DIRECTLY) return memcpy(to, (void *)from, size), true;
    if (!copier->pages) return copy_now(copier, to, from, size);
    for (size_t done = 0, more; done < size; done += more) {
        size_t offset = (from + done) % PAGE_BYTES;
        const char *page = kept_page(copier, from + done - offset);
        if (!page) return false;
        memcpy((char *)to + done, page + offset, more = Py_MIN(size - done, PAGE_BYTES - offset));
    }
    return true;
}

uintptr_t copy_pointer(Copier *copier, uintptr_t from) {
    uintptr_t value;
    return copy_bytes(copier, &value, from, sizeof value) ? value : 0;
}

/* Returns how many of the first pieces were copied whole. */
static size_t copy_together(Copier *copier, Piece *pieces, size_t count) {
    struct iovec to[MAX_PIECES] = {0}, from[MAX_PIECES] = {0};
    for (size_t i = 0; i < count; i++) {
        to[i] = (struct iovec){pieces[i].to, pieces[i].size};
        from[i] = (struct iovec){(void *)pieces[i].from, pieces[i].size};
    }
    size_t size = transfer(copier, to, from, (int)count), whole = 0;
    for (; whole < count && pieces[whole].size <= size; whole++) {
        size -= pieces[whole].size;
        pieces[whole].is_copied = true;
    }
    return whole;
}

void copy_pieces(Copier *copier, Piece *pieces, size_t count) {
    for (size_t done = 0; done < count;) {
        Piece *next = &pieces[done];
        size_t whole = copier->way == DIRECTLY || copier->pages
                           ? 0
                           : copy_together(copier, next, Py_MIN(count - done, MAX_PIECES));
        if (!whole) next->is_copied = copy_bytes(copier, next->to, next->from, next->size);
        done += Py_MAX(whole, 1);
    }
}
