/* How many cores the process may use. */
#include "sample/cores.h"

#include "sample/proc.h"

#include <sched.h>
#include <unistd.h>

#define QUOTA_KEPT_NS (10000 * MS_NS)
#define NO_QUOTA UINT32_MAX

static bool read_setting(const char *root, const char *group, const char *name, char *text, size_t size) {
    char path[640];
    return (size_t)snprintf(path, sizeof path, "%s%s/%s", root, group, name) < sizeof path &&
           proc_read(path, text, size);
}

static uint32_t quota_of(const char *group, bool is_version_2) {
    char text[64], *next = text;
    const char *root = is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    if (!read_setting(root, group, is_version_2 ? "cpu.max" : "cpu.cfs_quota_us", text, sizeof text)) return NO_QUOTA;
    long long quota_us = strtoll(text, &next, 10); /* "max" and -1 mean none */
    if (quota_us <= 0) return NO_QUOTA;
    if (!is_version_2) read_setting(root, group, "cpu.cfs_period_us", next = text, sizeof text);
    long long period_us = strtoll(next, NULL, 10);
    return period_us > 0 ? (uint32_t)Py_MIN(1000.0 * (double)quota_us / (double)period_us, NO_QUOTA) : NO_QUOTA;
}

/* Each ancestor's quota holds too. In a container the path may not exist, and the root is the container's own group. */
static uint32_t least_quota(char *group, bool is_version_2) {
    uint32_t least = NO_QUOTA;
    for (char *slash = group + (group[1] ? strlen(group) : 0); slash; slash = strrchr(group, '/')) {
        *slash = 0;
        uint32_t quota = quota_of(group, is_version_2);
        least = Py_MIN(least, quota);
    }
    return least;
}

static bool names_cpu(char *controllers) {
    for (const char *name; (name = strsep(&controllers, ","));) {
        if (!strcmp(name, "cpu")) return true;
    }
    return false;
}

static uint32_t find_quota(void) {
    char text[4096], *rest = text, *unified = NULL;
    proc_read("/proc/self/cgroup", text, sizeof text);
    for (char *line; (line = strsep(&rest, "\n"));) { /* number:controllers:path */
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (!line || line[0] != '/') continue;
        if (!controllers[0]) unified = line;
        else if (names_cpu(controllers)) return least_quota(line, false);
    }
    return unified ? least_quota(unified, true) : NO_QUOTA;
}

uint32_t usable_millicores(void) {
    /* A child inherits these with its cgroup, so a new pool does not read the same files in each worker. */
    static uint32_t quota;
    static uint64_t found_ns;
    if (!found_ns || now_ns() - found_ns > QUOTA_KEPT_NS) {
        quota = find_quota();
        found_ns = now_ns();
    }
    cpu_set_t allowed[8];
    if (sched_getaffinity(getpid(), sizeof allowed, allowed)) return quota == NO_QUOTA ? 0 : quota;
    return Py_MIN(1000u * (uint32_t)CPU_COUNT_S(sizeof allowed, allowed), quota);
}
