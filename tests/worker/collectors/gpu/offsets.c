/* Compiles only if _native/cupti/abi.h agrees with NVIDIA's headers. */
#include "stand_in.h"

#include "abi.h"

#define WIDTH(type, field) sizeof(((type *)0)->field)
#define SAME(ours, theirs) \
    _Static_assert(offsetof(OURS, ours) == offsetof(THEIRS, theirs) && WIDTH(OURS, ours) == WIDTH(THEIRS, theirs), \
                   #ours)
#define EQUAL(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #ours)
#define COMMON \
    SAME(kind, kind); \
    SAME(start, start); \
    SAME(end, end); \
    SAME(correlation, correlationId); \
    _Static_assert(sizeof(OURS) <= sizeof(THEIRS), "a prefix")
#define WORK \
    COMMON; \
    SAME(place.device, deviceId); \
    SAME(place.context, contextId); \
    SAME(place.stream, streamId); \
    SAME(graph, graphId); \
    SAME(graph_node, graphNodeId)
#define COPY \
    WORK; \
    SAME(bytes, bytes); \
    SAME(direction, copyKind); \
    SAME(from_memory, srcKind); \
    SAME(to_memory, dstKind)

#define OURS KernelActivity
#define THEIRS Kernel
WORK;
SAME(name, name);
SAME(registers, registersPerThread);
SAME(static_shared, staticSharedMemory);
SAME(dynamic_shared, dynamicSharedMemory);
SAME(grid[0], gridX);
SAME(grid[1], gridY);
SAME(grid[2], gridZ);
SAME(block[0], blockX);
SAME(block[1], blockY);
SAME(block[2], blockZ);
#undef OURS
#undef THEIRS

#define OURS CopyActivity
#define THEIRS CUpti_ActivityMemcpy6
COPY;
#undef OURS
#undef THEIRS

#define OURS PeerCopyActivity
#define THEIRS CUpti_ActivityMemcpyPtoP4
COPY;
SAME(from_device, srcDeviceId);
SAME(from_context, srcContextId);
SAME(to_device, dstDeviceId);
SAME(to_context, dstContextId);
#undef OURS
#undef THEIRS

#define OURS SetActivity
#define THEIRS CUpti_ActivityMemset4
WORK;
SAME(bytes, bytes);
SAME(memory, memoryKind);
#undef OURS
#undef THEIRS

#define OURS CallActivity
#define THEIRS CUpti_ActivityAPI
COMMON;
SAME(callback_id, cbid);
SAME(thread, threadId);

EQUAL(KIND_COPY, CUPTI_ACTIVITY_KIND_MEMCPY);
EQUAL(KIND_SET, CUPTI_ACTIVITY_KIND_MEMSET);
EQUAL(KIND_DRIVER, CUPTI_ACTIVITY_KIND_DRIVER);
EQUAL(KIND_RUNTIME, CUPTI_ACTIVITY_KIND_RUNTIME);
EQUAL(KIND_KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
EQUAL(KIND_PEER_COPY, CUPTI_ACTIVITY_KIND_MEMCPY2);
EQUAL(RESULT_OK, CUPTI_SUCCESS);
EQUAL(RESULT_END_OF_BUFFER, CUPTI_ERROR_MAX_LIMIT_REACHED);
EQUAL(RESULT_OTHER_SUBSCRIBER, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
EQUAL(DOMAIN_DRIVER, CUPTI_CB_DOMAIN_DRIVER_API);
EQUAL(DOMAIN_RUNTIME, CUPTI_CB_DOMAIN_RUNTIME_API);
EQUAL(FLUSH_FINISHED, CUPTI_ACTIVITY_FLAG_NONE);
EQUAL(FLUSH_FORCED, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
EQUAL(THREAD_IDS_OF_SYSTEM, CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);
EQUAL(RUNTIME_GET_LAST_ERROR, CUPTI_RUNTIME_TRACE_CBID_cudaGetLastError_v3020);
EQUAL(RUNTIME_GET_DEVICE, CUPTI_RUNTIME_TRACE_CBID_cudaGetDevice_v3020);
EQUAL(DRIVER_GET_CONTEXT, CUPTI_DRIVER_TRACE_CBID_cuCtxGetCurrent);
EQUAL(DRIVER_GET_CONTEXT_STATE, CUPTI_DRIVER_TRACE_CBID_cuDevicePrimaryCtxGetState);
EQUAL(DRIVER_GET_KERNEL_ATTRIBUTE, CUPTI_DRIVER_TRACE_CBID_cuKernelGetAttribute);
