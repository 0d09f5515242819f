/* Stands in until the runtime names its own threads; their names in /proc tell meanwhile. */
#include "sample/thread_table.h"

__attribute__((weak)) bool thread_is_ours(uint32_t tid) { return false; }
