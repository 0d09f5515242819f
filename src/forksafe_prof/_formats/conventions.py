"""What our traces mean by certain values. Writers and readers share these; docs/formats.md describes them."""

from forksafe_prof._spool import collector_states

TRACE_VERSION = 2  # of the top-level `fsprof` object

# Pids and tids from here are made up. The kernel's largest pid is 2**22, so none of them is a real one.
FIRST_MADE_UP_ID = 10_000_000

# Arguments of a slice that the start or the end of the recording cut short.
BEGAN_EARLIER = "fsprof.began_earlier"
UNFINISHED = "fsprof.unfinished"

# An argument of an operator or span, which the CUDA calls made in it and their GPU work repeat.
EXTERNAL_ID = "External id"

# Categories. A state is the innermost slice of a row of samples, and the only kind in a native thread's row.
PYTHON_SAMPLE = "python_sample"
PYTHON_STATE = "python_state"
NATIVE_STATE = "native_state"

# Kineto's categories, some of which we write too. Those with capitals are of its releases of 2021.
SPAN_CATEGORY = "user_annotation"
OPERATOR_CATEGORIES = frozenset(("cpu_op", "Operator"))
CALL_CATEGORIES = frozenset(("cuda_runtime", "cuda_driver", "mtia_runtime", "Runtime"))
WORK_CATEGORIES = frozenset(
    ("kernel", "gpu_memcpy", "gpu_memset", "mtia_ccp_events", "Kernel", "Memcpy", "Memset")
)

TORN_STACK = "(torn stack)"  # the outermost frame of a sample whose outer frames may be missing

THINNING_NOTE = "to keep the capture small"  # how the part of a host's `reason` that tells of thinning begins

COARSE_SAMPLES = "coarse samples"  # the name of a slice, and of its row

# Names of metadata events.
SOURCE_FILE = "source_file"
STACKS = "stacks"
SAMPLE_TOTALS = "sample_totals"
SHARED_ROW = "shared_row"

COLLECTOR_OK = collector_states.OK  # in a process's `collectors`; any other text says what is missing

LATEST_US = 2**63 // 1000  # a reader refuses times and lengths from here

# The most that a reader takes as one value. Parsed, a value can need forty times its size in memory.
LARGEST_VALUE = 16_000_000  # an event, or a top-level key
LARGEST_SUMMARY = 64_000_000  # the `fsprof` object, which lists every process of every host

# The counters of a process's memory.
RESIDENT = "memory (MB)"
PRIVATE = "private memory (MB)"
PROPORTIONAL = "proportional memory (MB)"
ANONYMOUS = "anonymous memory (MB)"
FAULTED = "page faults (MB)"  # so far, at one page each
MEMORY_COUNTERS = frozenset((RESIDENT, PRIVATE, PROPORTIONAL, ANONYMOUS, FAULTED))
