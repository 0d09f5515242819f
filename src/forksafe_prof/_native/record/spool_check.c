/* Finds out whether somebody has deleted a running capture's files. Writers cannot tell: a mapping outlives its
 * file's name. The capture's owner does the repair, in _spool/keeper.py. No GIL is needed. */
#include "record/record.h"

#include <sys/stat.h>
#include <unistd.h>

/* A file that cannot be reached, as after setuid, may well be there. */
static bool says_gone(int code) { return code == ENOENT || code == ENOTDIR; }

static bool is_gone_or_replaced(const char *path, FileId known) {
    struct stat status;
    if (stat(path, &status) < 0) return says_gone(errno);
    return status.st_dev != known.device || status.st_ino != known.inode;
}

static bool is_segment_of(const char *name, uint32_t generation) {
    const char *ending = strrchr(name, '.');
    unsigned int found = 0;
    if (!ending || strcmp(ending, ".seg") != 0) return false;
    sscanf(name, "%*u-%*u-%*u-%*u-%u", &found);
    return found == generation;
}

/* A segment is counted as made once it is there, and that count is read before the listing. It is counted as removed
 * while it is still there, and that count is read after the listing. So a listing that comes up short means a deletion,
 * whatever workers and thinning do meanwhile. */
static bool lacks_segments(const ControlHeader *header, const char *spool) {
    uint32_t made = LOAD(header->segment_count), found = 0;
    pause_main_thread();
    FolderListing files = {spool};
    bool is_listed = with_free_descriptor(listing_read, &files) == 0;
    for (char *name; (name = listing_next(&files));) found += is_segment_of(name, header->generation);
    free(files.entries);
    return is_listed && found + LOAD(header->removed_count) < made;
}

static uint32_t find_damage(const Control *control, const char *home, const char *id) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/spools/%s/control", home, id);
    if (is_gone_or_replaced(path, control->file)) return DAMAGE_TO_SPOOL;
    snprintf(path, sizeof path, "%s/spools/%s", home, id);
    if (lacks_segments(control->header, path)) return DAMAGE_TO_SPOOL;
    snprintf(path, sizeof path, "%s/%s" ANNOUNCEMENT, home, id);
    return access(path, F_OK) < 0 && says_gone(errno) ? DAMAGE_TO_ANNOUNCEMENT : DAMAGE_NONE;
}

uint32_t spool_check(Control *control, const char *home, const char *id) {
    /* After a chroot the spool only seems to have gone, and must not be made again under the new root. The program
     * may call it while we look. */
    uint32_t damage = is_gone_or_replaced("/", control->root) ? DAMAGE_NONE : find_damage(control, home, id);
    if (damage && is_gone_or_replaced("/", control->root)) damage = DAMAGE_NONE;
    STORE(control->header->damage, damage);
    return damage;
}
