/* What checks.c has found. It stands apart, since the checks use the files that read it. */
#include "cpython/private.h"

struct Found found;
