/* Notices changes to FSPROF_DIR, a spool and the config file, with one stat of each and no descriptor. */
#include "monitor/monitor.h"

#include <sys/stat.h>
#include <unistd.h>

static Version home, config;
uint32_t watch_home_changes;

/* File times are coarse, so a second change soon after the first may leave the time as it was. A version counts as
 * changed until it has been looked at once more after that. */
static bool may_have_changed(Version *known, const struct stat *status) {
    uint64_t changed_ns = (uint64_t)status->st_ctim.tv_sec * 1000 * MS_NS + (uint64_t)status->st_ctim.tv_nsec;
    if (status->st_ino != known->inode || changed_ns != known->changed_ns) {
        *known = (Version){status->st_ino, changed_ns, now_ns() + (status->st_ctim.tv_nsec ? 20 : 2000) * MS_NS};
        return true;
    }
    bool was_unsettled = known->unsettled_until_ns;
    if (now_ns() >= known->unsettled_until_ns) known->unsettled_until_ns = 0;
    return was_unsettled;
}

/* Whoever can write there can start captures in our workers. `fsprof_dir.inspect` applies the same rule, and words it.
 */
static bool is_trusted(const char *path, struct stat *status) {
    uid_t user = geteuid();
    if (lstat(path, status) < 0) return false;
    if (S_ISLNK(status->st_mode) && (status->st_uid == 0 || status->st_uid == user) && stat(path, status) < 0)
        return false;
    bool others_write = status->st_mode & S_IWOTH || (status->st_mode & S_IWGRP && status->st_gid != getegid());
    return status->st_uid == user && S_ISDIR(status->st_mode) && !others_write;
}

HomeState watch_home(void) {
    struct stat status;
    if (!is_trusted(worker.home, &status)) return watch_home_again(), HOME_UNUSABLE;
    if (!may_have_changed(&home, &status)) return HOME_AS_BEFORE;
    watch_home_changes++;
    return HOME_MAY_HAVE_CHANGED;
}

void watch_home_again(void) { home = (Version){0}; }

bool watch_path_may_have_changed(Version *known, const char *path) {
    struct stat status = {0};
    stat(path, &status);
    return may_have_changed(known, &status);
}

/* Python compares the times again before it reads, so a look that finds them unchanged would do nothing. */
bool watch_config_has_changed(void) {
    if (!worker.config_path) return false;
    config.unsettled_until_ns = 0;
    return watch_path_may_have_changed(&config, worker.config_path);
}
