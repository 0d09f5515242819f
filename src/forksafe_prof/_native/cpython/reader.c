/* A reader's life, and the check at import that it reads this interpreter truly. */
#include "cpython/reader_parts.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static pid_t own_thread(void) { return (pid_t)syscall(SYS_gettid); }

Reader *reader_new(pid_t pid) {
    Reader *reader =
        mmap(NULL, sizeof *reader, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reader == MAP_FAILED) return NULL;
    madvise(reader, sizeof *reader, MADV_DONTFORK);
    madvise(reader, sizeof *reader, MADV_NOHUGEPAGE); /* most of it is never touched */
    reader->copier = (Copier){.pid = pid, .is_own = pid == getpid(), .caller = own_thread()};
    reader->addresses = addresses_in(pid);
    return reader;
}

void reader_free(Reader *reader) {
    if (!reader) return;
    if (reader->copier.caller == own_thread()) copier_close(&reader->copier); /* no other thread has its descriptors */
    munmap(reader, sizeof *reader);
}

const char *reader_fault(const Reader *reader) { return layout_fault ? layout_fault : reader->copier.fault; }

void reader_enter_thread(Reader *reader, bool keeps_descriptors) {
    Copier *copier = &reader->copier;
    *copier = (Copier){copier->pid, own_thread(), .is_own = copier->is_own, .keeps_descriptors = keeps_descriptors};
    copier_begin(copier);
    copy_pointer(copier, reader->addresses.interpreters); /* so that reader_fault can tell */
    copier_end(copier);
}

void reader_enter_fork(Reader *reader) { reader->copier.way = DIRECTLY; }

void reader_reset_in_child(ForkFacts fork) { threads_note_first(); }

static bool text_is(ReadText text, PyObject *string) {
    if (!PyUnicode_IS_ASCII(string) || PyUnicode_GET_LENGTH(string) > MAX_CHARACTERS) return true; /* not comparable */
    return text.size == PyUnicode_GET_LENGTH(string) && !memcmp(text.data, PyUnicode_DATA(string), text.size);
}

static bool innermost_frame_agrees(const ReadStack *stack) {
    PyFrameObject *frame = PyEval_GetFrame();
    if (!frame || !stack->count) return !frame && !stack->count;
    const ReadFrame *read = &stack->frames[stack->count - 1];
    PyCodeObject *code = PyFrame_GetCode(frame);
    int line = PyFrame_GetLineNumber(frame);
    bool agrees = text_is(read->function->name, code->co_qualname) &&
                  text_is(read->function->file, code->co_filename) &&
                  (int)read->function->first_line == code->co_firstlineno && (line <= 0 || (int)read->line == line);
    Py_DECREF(code);
    return agrees;
}

static bool own_thread_agrees(Reader *reader) {
    PyThreadState *own = PyThreadState_Get();
    size_t count;
    const ReadThread *thread = reader_threads(reader, &count), *end = thread + count;
    while (thread != end && thread->state != (uintptr_t)own) thread++;
    if (thread == end || thread->id != PyThreadState_GetID(own) || thread->interpreter != 0) return false;
#ifndef Py_GIL_DISABLED
    if (!thread->holds_gil) return false;
#endif
    ReadStack stack;
    return reader_stack(reader, thread, &stack) && !stack.is_torn && innermost_frame_agrees(&stack);
}

/* A copy that is refused now says nothing about the layout, and is reported by the reader that meets it. */
int reader_setup(PyObject *module) {
    static bool is_checked; /* a second import must not change the layout under a running reader */
    if (!SWAP_IF(is_checked, false, true)) return 0;
    threads_note_first();
    bool is_known = layout_setup();
    Reader *reader = is_known ? reader_new(getpid()) : NULL;
    if (reader) is_known = own_thread_agrees(reader) || reader->copier.fault;
    if (reader && is_known) names_check(reader);
    reader_free(reader);
    if (!is_known) layout_fault = "this Python is laid out otherwise than the one that forksafe-prof was built for";
    return 0;
}
