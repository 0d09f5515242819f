/* Drives the reader for its tests. It is compiled with the reader's own files, and reader_driver.py loads it. */
#include "cpython/reader.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

void (*driver_before_copy)(void);

/* The reader's calls come here, so that a test can act between two of them. */
ssize_t process_vm_readv(pid_t pid, const struct iovec *to, unsigned long to_count, const struct iovec *from,
                         unsigned long from_count, unsigned long flags) {
    if (driver_before_copy) driver_before_copy();
    return syscall(SYS_process_vm_readv, pid, to, to_count, from, from_count, flags);
}

static void put_text(FILE *out, ReadText text) { fprintf(out, "\x1f%.*s", (int)text.size, text.data); }

/* One record for each thread. */
static void put_thread(FILE *out, const ReadThread *thread, ReadText name, const ReadStack *stack) {
    fprintf(out, "%u %ld %d %d %u %u", thread->thread, (long)thread->interpreter, thread->holds_gil, stack->is_torn,
            stack->cut_at, stack->cut);
    put_text(out, name);
    for (uint32_t i = 0; i < stack->count; i++) {
        put_text(out, stack->frames[i].function->name);
        put_text(out, stack->frames[i].function->file);
        fprintf(out, "\x1f%u\x1f%lu", stack->frames[i].line, (unsigned long)stack->frames[i].function->key);
    }
    fputc('\x1e', out);
}

static void put_threads(FILE *out, Reader *reader, bool with_names) {
    size_t count;
    const ReadThread *threads = reader_threads(reader, &count);
    for (size_t i = 0; i < count; i++) {
        char name[4096];
        ReadText read = with_names ? reader_thread_name(reader, &threads[i]) : (ReadText){"", 0};
        ReadStack stack;
        memcpy(name, read.data, read.size);
        if (reader_stack(reader, &threads[i], &stack))
            put_thread(out, &threads[i], (ReadText){name, read.size}, &stack);
    }
}

PyObject *driver_read(Reader *reader) {
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    put_threads(out, reader, true);
    fclose(out);
    PyObject *result = PyBytes_FromStringAndSize(text, (Py_ssize_t)size);
    free(text);
    return result;
}

/* The names of the modules in a thread's stack. `between` is called once the stack has been read. */
PyObject *driver_modules(Reader *reader, uint32_t tid, uint64_t now, void (*between)(void)) {
    size_t count;
    const ReadThread *thread = reader_threads(reader, &count);
    while (thread->thread != tid) thread++;
    ReadStack stack;
    reader_stack(reader, thread, &stack);
    between();
    reader_name_modules(reader, &stack, now);
    PyObject *names = PyList_New(0);
    for (uint32_t i = 0; stack.modules && i < stack.count; i++) {
        ReadText name = stack.modules[i].name;
        if (name.size) PyList_Append(names, PyUnicode_FromStringAndSize(name.data, name.size));
    }
    return names;
}

static struct {
    pthread_t thread;
    FILE *out;
    int pause_us, keeps_descriptors, with_names, core, starter_core;
    clockid_t starter_clock;
} sampler;
int driver_rounds_left;

static uint64_t starter_cpu_ns(void) {
    struct timespec used;
    clock_gettime(sampler.starter_clock, &used);
    return (uint64_t)used.tv_sec * 1000000000ULL + (uint64_t)used.tv_nsec;
}

/* On a busy machine the starter can stand still for many pauses, which would count one stack many times. If it has
 * another core, this also waits until it is running there. */
static void pause_until_starter_moves(unsigned *seed) {
    uint64_t before_ns = starter_cpu_ns();
    do {
        usleep(sampler.pause_us / 2 + rand_r(seed) % sampler.pause_us);
        if (sampler.core != sampler.starter_core) before_ns = starter_cpu_ns();
    } while (starter_cpu_ns() == before_ns);
}

static void *sample(void *unused) {
    cpu_set_t cores = {0};
    CPU_SET(sampler.core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
    Reader *reader = reader_new(getpid());
    reader_enter_thread(reader, sampler.keeps_descriptors);
    /* Flat out, it could use up its rounds before the starter has started a thread. */
    for (size_t count = 0; !sampler.pause_us && count < 2;) reader_threads(reader, &count);
    for (unsigned seed = 1; LOAD(driver_rounds_left); ADD(driver_rounds_left, -1)) {
        if (sampler.pause_us) pause_until_starter_moves(&seed);
        put_threads(sampler.out, reader, sampler.with_names);
    }
    reader_free(reader);
    return NULL;
}

void driver_start(const char *path, int rounds, int pause_us, int keeps_descriptors, int with_names, int core) {
    sampler = (__typeof__(sampler)){0, fopen(path, "w"), pause_us, keeps_descriptors, with_names, core, sched_getcpu()};
    pthread_getcpuclockid(pthread_self(), &sampler.starter_clock);
    driver_rounds_left = rounds;
    pthread_create(&sampler.thread, NULL, sample, NULL);
}

void driver_join(void) {
    pthread_join(sampler.thread, NULL);
    fclose(sampler.out);
}
