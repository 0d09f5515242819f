#ifndef FSPROF_CORES_H
#define FSPROF_CORES_H

#include "native.h"

/* The cores that this process may use, by its affinity and its cgroups' quotas, in thousandths. 0 if unknown. */
uint32_t usable_millicores(void);

#endif
