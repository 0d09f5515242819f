"""The stored layout. docs/formats.md describes it; _native/record/format.h mirrors it."""

from struct import Struct

VERSION = 2
CONTROL_MAGIC = b"FSPRCTL\0"
SEGMENT_MAGIC = b"FSPRSEG\0"

# magic, version, stop reason, start, end, wall clock at start, budget, used, slots used, slots, text size,
# generation, segments made
CONTROL = Struct("<8sIIQQQQQIIIII20x")
# The end of that header, which a new control file has as zeros: segments that thinning removed, shortages
CONTROL_END = Struct("<88xI2xH")
# pid, ppid, birth, dropped, cause. One shared slot follows the header, and then the numbered ones.
LOSS_SLOT = Struct("<IIQQi4x")
# magic, version, kind, header size, pid, ppid, birth, namespace, size, writer, sequence, clock, generation
SEGMENT = Struct("<8sHHIIIQQQIIII")
# bytes << 8 | type, thread, time
RECORD = Struct("<IIQ")
# time, CPU time, resident bytes, bytes read, bytes written
RESOURCES = Struct("<QQQQQ")
# time, CPU time of other work, time throttled, the quota in cores or 0, whether other work is known
LOAD = Struct("<QqQd?7x")
# time, anonymous bytes, bytes of page faults; then resident, private and proportional bytes, or 0 if not read
MEMORY = Struct("<QQQQQQ")
# Those three are the owner's readings. Each has a file of rows, named by a worker's id and this ending.
READING_ENDINGS = RESOURCES_ENDING, LOAD_ENDING, MEMORY_ENDING = ".res", ".load", ".mem"

STOP_NONE, STOP_OWNER, STOP_SIZE, STOP_ORPHANED, STOP_DISK, STOP_RENEWED = range(6)
DAMAGE_NONE, DAMAGE_TO_ANNOUNCEMENT, DAMAGE_TO_SPOOL = range(3)
CAUSE_BUSY, CAUSE_SIZE, CAUSE_DISK, CAUSE_DELETED = -1, -2, -3, -4  # other causes are errno values
SHORTAGE_OF_DETAILS, SHORTAGE_OF_SAMPLES = 1, 2
SEGMENT_APPEND = 1
SEGMENT_OPEN_CALLS = 3
SEGMENT_THINNED = 4
THINNED_SEQUENCE = 2**32 - 1  # in the name of a writer's thinned segment, which comes before its others
CLOCK_MONOTONIC = 0

PROCESS, THREAD, SPAN_BEGIN, SPAN_END, INSTANT, COUNTER, STEP, FRAME, STACK, SAMPLE, GC, FORK = range(1, 13)
LINK, OPERATORS = 13, 14
GPU_NAME, GPU_KERNEL, GPU_TRANSFER, GPU_CALL = range(15, 19)
VALUE_NONE, VALUE_FALSE, VALUE_TRUE, VALUE_INT, VALUE_FLOAT, VALUE_TEXT = range(6)
BEGAN_EARLIER, UNFINISHED = 1, 2
CALLS, FUNCTION, OPEN_CALLS = 25, 26, 27
FIRST_CALL_WRITER = 16
OPERATOR_WRITER, GPU_WRITER, SAMPLE_WRITER = 1, 2, 3
NODES, STATE, TICK, SAMPLING = range(28, 32)
TOTALS, COARSE, LEFT_OUT = range(32, 35)  # only in a thinned segment
SUBJECT_THREAD, SUBJECT_ADDRESS, SUBJECT_SEMAPHORE, SUBJECT_INODE, SUBJECT_PROCESS = range(1, 6)
HOLDS_GIL, IS_NATIVE, IS_TORN, HAS_ENDED, HAS_WOKEN = 1, 2, 4, 8, 16
SLOWED_BY_LOAD, SLOWED_BY_COST, SLOWED_BY_RING, SLOWED_BY_BUDGET = 1, 2, 3, 4
LACKS_WAITS, LACKS_QUEUE_TIMES, LACKS_NATIVE_THREADS, LACKS_SOME_THREADS, LACKS_FAIR_LOOKS = 1, 2, 4, 8, 16
WAIT_FOR_GIL = 1  # the waits after this one are of a thread that is blocked
WHOLE_SHARE = 10_000
GIVES, TAKES, GIVER_LEFT_OUT = 0, 1, 2
STEP_LEFT_OUT = 4  # a flag: the record only ends the step before
IS_ANNOTATION, IS_ASYNC, IS_UNFINISHED = 1, 2, 4

# The flight recorder: its folder in FSPROF_DIR, its kind of segment, and its own type of record.
RING_POOL, SEGMENT_RING, USAGE = "flight", 2, 20

# when it began, whether it overran its deadline
FORK_BODY = Struct("<QI")
# start, end, name, shapes, torch's thread number or 0 for the main thread, flags
OPERATOR = Struct("<QQIIII")


def worker_id(pid: int, birth_ns: int) -> str:
    """Unlike a pid, it is not reused and does not survive exec."""
    return f"{pid}-{birth_ns}"


def split_worker_id(worker: str) -> tuple[int, int]:
    pid, birth_ns = worker.split("-")
    return int(pid), int(birth_ns)
