/* Offers this module to the driver, which calls InitializeInjection in whatever library the variable names, from
 * the first cuInit of a process. That is the one moment that is sure to come before the first kernel.
 *
 * setenv can free the array that another thread's getenv is reading, so a new array is published instead, and
 * none is ever freed. os.environ does not see the change. */
#include "cupti/cupti.h"

#include <dlfcn.h>
#include <unistd.h>

#define VARIABLE "CUDA_INJECTION64_PATH"

/* Any installation's, since a parent in another environment may have passed its own on. */
static bool is_ours(const char *text) { return strstr(text, "/forksafe_prof/_native/core.") != NULL; }

static bool is_entry(const char *entry) { return strncmp(entry, VARIABLE "=", sizeof VARIABLE) == 0; }

bool hook_is_foreign(void) {
    const char *value = getenv(VARIABLE);
    return value && *value && !is_ours(value);
}

static char *own_entry;

/* At import. Later, a thread of the program might hold the dynamic loader's lock and be waiting for the GIL. */
void hook_setup(void) {
    Dl_info found;
    if (own_entry || !dladdr((void *)hook_offer, &found)) return;
    if (asprintf(&own_entry, VARIABLE "=%s", found.dli_fname) < 0) own_entry = NULL;
}

static size_t count_entries(char **entries) {
    size_t count = 0;
    while (entries && entries[count]) count++;
    return count;
}

void hook_offer(bool offered) {
    static char **published[2]; /* the last of each sort, so that repeated captures leak nothing */
    const char *value = getenv(VARIABLE);
    if (offered ? hook_is_foreign() || !own_entry : !value || !is_ours(value)) return;
    char **old = environ, **new = calloc(count_entries(old) + 2, sizeof *new);
    if (!new) return;
    size_t count = 0;
    for (; old && *old; old++) {
        if (!is_entry(*old)) new[count++] = *old;
    }
    if (offered) new[count++] = own_entry;
    char **last = published[offered];
    if (last && count_entries(last) == count && memcmp(last, new, count * sizeof *new) == 0) free(new);
    else published[offered] = new;
    STORE(environ, published[offered]);
}
