/* Looks at NVIDIA's driver without loading or initialising it. After cuInit, even one that fails, no forked
 * child can use CUDA, so that call is the program's alone to make. */
#include "cupti/cupti.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define DRIVER "libcuda.so.1"

static bool is_on_library_path(void) {
    char path[PATH_MAX];
    for (const char *rest = getenv("LD_LIBRARY_PATH"); rest && *rest; rest += *rest == ':') {
        int length = (int)strcspn(rest, ":");
        if (snprintf(path, sizeof path, "%.*s/" DRIVER, length, rest) < PATH_MAX && access(path, F_OK) == 0)
            return true;
        rest += length;
    }
    return false;
}

/* Asked once. Where there is no driver, nothing else in these files runs. */
bool driver_is_installed(void) {
    static const char *const signs[] = {"/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvmap"};
    static int answer;
    if (!LOAD(answer)) {
        bool found = is_on_library_path();
        for (size_t i = 0; i < Py_ARRAY_LENGTH(signs) && !found; i++) found = access(signs[i], F_OK) == 0;
        STORE(answer, found ? 1 : -1);
    }
    return LOAD(answer) > 0;
}

static bool is_driver_thread(int tasks, const char *task) {
    char path[64], name[17] = "";
    int fd = snprintf(path, sizeof path, "%s/comm", task) < (int)sizeof path ? openat(tasks, path, O_RDONLY | O_CLOEXEC)
                                                                             : -1;
    if (fd < 0) return false;
    (void)!read(fd, name, sizeof name - 1);
    close(fd);
    return strncmp(name, "cuda", 4) == 0 &&
           (strspn(name + 4, "0123456789abcdefABCDEF") == 11 || strcmp(name + 4, "-EvtHandlr\n") == 0);
}

/* cuInit leaves a thread with a name like cuda00001400006. This runs inside fork(), so it does not allocate. */
bool driver_has_thread(void) {
    struct Entry {
        uint64_t inode, offset;
        uint16_t size;
        uint8_t type;
        char name[];
    };
    _Alignas(8) char entries[2048];
    int tasks = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool found = false;
    for (long size; tasks >= 0 && !found && (size = syscall(SYS_getdents64, tasks, entries, sizeof entries)) > 0;) {
        for (long at = 0; at < size && !found; at += ((struct Entry *)(entries + at))->size) {
            const char *task = ((struct Entry *)(entries + at))->name;
            found = task[0] != '.' && is_driver_thread(tasks, task);
        }
    }
    if (tasks >= 0) close(tasks);
    return found;
}

void *driver_function(const char *name) {
    static void *library;
    if (!LOAD(library)) STORE(library, dlopen(DRIVER, RTLD_LAZY | RTLD_NOLOAD));
    void *function = LOAD(library) ? dlsym(LOAD(library), name) : NULL;
    dlerror();
    return function;
}

typedef int Query(int *);

/* Both queries are answered before cuInit, and start nothing. */
static bool ask(Query **query, const char *name, int *answer) {
    if (!LOAD(*query)) STORE(*query, (Query *)driver_function(name));
    return LOAD(*query) && LOAD(*query)(answer) == 0;
}

bool driver_is_initialised(void) {
    static Query *query;
    int devices;
    return ask(&query, "cuDeviceGetCount", &devices);
}

int driver_version(void) {
    static Query *query;
    int version;
    return ask(&query, "cuDriverGetVersion", &version) ? version : 0;
}
