/* Reads /proc from the sampler thread.
 *
 * In the program's descriptor table, each open would take the lowest free number, which the program may be counting on
 * or about to close. So the thread has a table of its own. Where that is refused it shares, and keeps nothing open. */
#include "sample/proc.h"

#include "runtime/runtime.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_KEPT_FILES 256

static uint32_t thread_number, own_tid, first_tid;
static pthread_t owner;
static int kept_below; /* descriptors under this number may stay open; 0 in a shared table */
static bool shows_our_tids; /* false if /proc is missing, or belongs to another pid namespace */
static TaskFile task_folder;

static void list_numbers(int folder, void (*visit)(void *context, uint32_t number), void *context) {
    _Alignas(8) char entries[2048];
    for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
        for (struct dirent64 *entry = (void *)entries; (char *)entry < entries + size;
             entry = (void *)((char *)entry + entry->d_reclen)) {
            if (entry->d_name[0] != '.') visit(context, (uint32_t)strtoul(entry->d_name, NULL, 10));
        }
    }
}

void proc_enter_thread(void) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    kept_below = descriptor_table_make_own() ? (int)Py_MIN(limit.rlim_cur / 2, (rlim_t)MAX_KEPT_FILES) : 0;
    owner = pthread_self();
    first_tid = (uint32_t)getpid();
    own_tid = (uint32_t)syscall(SYS_gettid);
    thread_number++;
    char pid[16] = "";
    shows_our_tids = readlink("/proc/self", pid, sizeof pid - 1) > 0 && atoi(pid) == (int)first_tid;
}

void proc_leave_thread(void) {
    kept_below = 0;
    thread_number++;
}

bool proc_keeps_descriptors(void) { return kept_below && pthread_equal(owner, pthread_self()); }

uint32_t proc_first_tid(void) { return first_tid; }

uint32_t proc_own_tid(void) { return own_tid; }

uint32_t proc_thread_number(void) { return thread_number; }

static bool is_kept(const TaskFile *file) { return file && file->table == thread_number && proc_keeps_descriptors(); }

/* Ends one use of a descriptor. */
static void keep_or_close(TaskFile *kept, int fd) {
    if (is_kept(kept)) return;
    if (kept && fd < kept_below && proc_keeps_descriptors()) *kept = (TaskFile){thread_number, fd};
    else close(fd);
}

void task_file_close(TaskFile *file) {
    if (is_kept(file)) close(file->fd);
    *file = (TaskFile){0};
}

static size_t terminate(char *text, ssize_t length) {
    size_t kept = length > 0 ? (size_t)length : 0;
    text[kept] = 0;
    return kept;
}

static size_t read_from(int fd, TaskFile *kept, char *text, size_t size) {
    if (fd < 0) return terminate(text, 0);
    ssize_t length = pread(fd, text, size - 1, 0);
    keep_or_close(kept, fd);
    return terminate(text, length);
}

size_t proc_read(const char *path, char *text, size_t size) {
    return read_from(open(path, O_RDONLY | O_CLOEXEC), NULL, text, size);
}

size_t task_read(uint32_t tid, const char *name, TaskFile *kept, char *text, size_t size) {
    if (is_kept(kept)) return read_from(kept->fd, kept, text, size);
    char path[96];
    snprintf(path, sizeof path, "/proc/self/task/%u/%s", tid, name);
    return read_from(shows_our_tids ? open(path, O_RDONLY | O_CLOEXEC) : -1, kept, text, size);
}

size_t task_read_link(uint32_t tid, const char *name, char *text, size_t size) {
    char path[96];
    snprintf(path, sizeof path, "/proc/self/task/%u/%s", tid, name);
    return terminate(text, shows_our_tids ? readlink(path, text, size - 1) : 0);
}

static int open_task_folder(void) {
    if (is_kept(&task_folder)) return task_folder.fd;
    return shows_our_tids ? open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
}

size_t proc_count_threads(void) {
    int folder = open_task_folder();
    if (folder < 0) return 0;
    struct stat status;
    bool is_known = fstat(folder, &status) == 0;
    keep_or_close(&task_folder, folder);
    /* A folder has two links, and one more for each folder in it. */
    return !is_known ? 0 : status.st_nlink > 2 ? status.st_nlink - 2 : 1;
}

void proc_list_threads(void (*visit)(void *context, uint32_t tid), void *context) {
    int folder = open_task_folder();
    if (folder < 0) return;
    lseek(folder, 0, SEEK_SET);
    list_numbers(folder, visit, context);
    keep_or_close(&task_folder, folder);
}

bool task_queue_times(uint32_t tid, TaskFile *kept, QueueTimes *times) {
    char text[80], *next;
    if (!task_read(tid, "schedstat", kept, text, sizeof text)) return false;
    strtoull(text, &next, 10); /* its time on a core, which lags behind the CPU clock */
    times->queued_ns = strtoull(next, &next, 10);
    times->turns = strtoull(next, NULL, 10);
    return times->turns || times->queued_ns; /* a kernel that does not count them shows zeros */
}

static bool find_time(const char *text, const char *name, uint64_t *time_ns) {
    const char *row = strstr(text, name), *colon = row ? strchr(row, ':') : NULL;
    if (!colon) return false;
    char *point;
    *time_ns = strtoull(colon + 1, &point, 10) * MS_NS; /* milliseconds, to six places */
    if (*point == '.') *time_ns += strtoull(point + 1, NULL, 10);
    return true;
}

bool task_core_times(uint32_t tid, TaskFile *kept, CoreTimes *times) {
    char text[512];
    task_read(tid, "sched", kept, text, sizeof text);
    return find_time(text, "\nse.exec_start", &times->last_on_core_ns) &&
           find_time(text, "\nse.sum_exec_runtime", &times->cpu_ns);
}
