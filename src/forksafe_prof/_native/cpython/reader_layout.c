/* Where CPython keeps what the reader needs: the offsets in its structs, and the addresses to start from. */
#define Py_BUILD_CORE_MODULE 1
#include "cpython/reader_parts.h"

#include "internal/pycore_interp.h"
#include "internal/pycore_runtime.h"
#include "internal/pycore_frame.h"
#if PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_interpframe.h"
#endif

#include <pthread.h>

Layout layout;
const char *layout_fault;

/* Fields move between patch releases, so from 3.13 the running interpreter's own table of offsets is believed. A field
 * that the table lacks is taken to lie as far from a neighbour that it has as our headers say. */
#if PY_VERSION_HEX >= 0x030D0000
#define OFFSET(type, field, published) ((size_t)_PyRuntime.debug_offsets.published)
#else
#define OFFSET(type, field, published) offsetof(type, field)
#endif
#define BESIDE(type, field, neighbour, its_offset) ((its_offset) + offsetof(type, field) - offsetof(type, neighbour))

static void find_interpreter_fields(void) {
    layout.interpreter.id = OFFSET(PyInterpreterState, id, interpreter_state.id);
    layout.interpreter.next = OFFSET(PyInterpreterState, next, interpreter_state.next);
    layout.interpreter.threads = OFFSET(PyInterpreterState, threads.head, interpreter_state.threads_head);
#if PY_VERSION_HEX >= 0x030C0000
    layout.interpreter.modules = OFFSET(PyInterpreterState, imports.modules, interpreter_state.imports_modules);
    layout.interpreter.gil = OFFSET(PyInterpreterState, ceval.gil, interpreter_state.ceval_gil);
#else
    layout.interpreter.modules = offsetof(PyInterpreterState, modules);
#endif
}

static void find_state_fields(void) {
    layout.state.next = OFFSET(PyThreadState, next, thread_state.next);
    layout.state.interpreter = OFFSET(PyThreadState, interp, thread_state.interp);
    layout.state.frame = OFFSET(PyThreadState, cframe, thread_state.current_frame);
    layout.state.pthread = OFFSET(PyThreadState, thread_id, thread_state.thread_id);
    layout.state.thread = OFFSET(PyThreadState, native_thread_id, thread_state.native_thread_id);
    layout.state.chunk = OFFSET(PyThreadState, datastack_chunk, thread_state.datastack_chunk);
    layout.state.id = BESIDE(PyThreadState, id, datastack_chunk, layout.state.chunk);
    layout.state.top = BESIDE(PyThreadState, datastack_top, datastack_chunk, layout.state.chunk);
    layout.state.limit = BESIDE(PyThreadState, datastack_limit, datastack_chunk, layout.state.chunk);
    layout.state.size = layout.state.limit + sizeof(void *);
#if HAS_CFRAMES
    layout.cframe_frame = offsetof(_PyCFrame, current_frame);
#endif
}

static void find_frame_fields(void) {
    layout.frame.code = OFFSET(_PyInterpreterFrame, f_code, interpreter_frame.executable);
    layout.frame.previous = OFFSET(_PyInterpreterFrame, previous, interpreter_frame.previous);
    layout.frame.instruction = OFFSET(_PyInterpreterFrame, prev_instr, interpreter_frame.instr_ptr);
    layout.frame.owner = OFFSET(_PyInterpreterFrame, owner, interpreter_frame.owner);
    layout.frame.locals = OFFSET(_PyInterpreterFrame, localsplus, interpreter_frame.localsplus);
    layout.frame.size = layout.frame.locals;
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX >= 0x030E0000
    layout.frame.bytecode_index = OFFSET(_PyInterpreterFrame, tlbc_index, interpreter_frame.tlbc_index);
#endif
}

static void find_code_fields(void) {
    layout.code.name = OFFSET(PyCodeObject, co_qualname, code_object.qualname);
    layout.code.file = OFFSET(PyCodeObject, co_filename, code_object.filename);
    layout.code.line_table = OFFSET(PyCodeObject, co_linetable, code_object.linetable);
    layout.code.first_line = OFFSET(PyCodeObject, co_firstlineno, code_object.firstlineno);
    layout.code.bytecode = OFFSET(PyCodeObject, co_code_adaptive, code_object.co_code_adaptive);
    layout.code.locals = BESIDE(PyCodeObject, co_nlocalsplus, co_firstlineno, layout.code.first_line);
    layout.code.stack = BESIDE(PyCodeObject, co_stacksize, co_firstlineno, layout.code.first_line);
    layout.code.first_traceable = BESIDE(PyCodeObject, _co_firsttraceable, co_code_adaptive, layout.code.bytecode);
    layout.code.size = layout.code.bytecode;
#if PY_VERSION_HEX >= 0x030C0000
    layout.code.version = BESIDE(PyCodeObject, co_version, co_firstlineno, layout.code.first_line);
#endif
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX >= 0x030E0000
    layout.code.copies = OFFSET(PyCodeObject, co_tlbc, code_object.co_tlbc);
#endif
}

/* A pthread_t is the address of the C library's record of the thread, which has the id within its first kilobyte. */
static void find_pthread_field(void) {
    Copier copier = {.pid = getpid(), .is_own = true, .caller = (pid_t)PyThread_get_thread_native_id()};
    pid_t words[256];
    copier_begin(&copier);
    size_t count = Py_ARRAY_LENGTH(words);
    while (count && !copy_bytes(&copier, words, (uintptr_t)pthread_self(), count * sizeof *words)) count /= 2;
    copier_end(&copier);
    for (size_t i = 1; i < count && !layout.pthread_thread; i++) {
        if (words[i] == copier.caller) layout.pthread_thread = i * sizeof *words;
    }
}

static bool all_within(size_t size, size_t most, const size_t *offsets, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (offsets[i] >= size) return false;
    }
    return size + sizeof(void *) <= most;
}

/* Each of these structs is a list of offsets after its size. The last of a frame's and a code's is the size again. */
#define FITS(part, most, spare) \
    all_within(layout.part.size, most, (size_t *)&layout.part + 1, sizeof layout.part / sizeof(size_t) - 1 - spare)

bool layout_setup(void) {
    find_interpreter_fields();
    find_state_fields();
    find_frame_fields();
    find_code_fields();
    find_pthread_field();
    return FITS(state, MAX_STATE_BYTES, 0) && FITS(frame, MAX_FRAME_BYTES, 1) && FITS(code, MAX_CODE_BYTES, 1);
}

/* These are our own addresses, which also hold for the processes that we are related to by fork alone. */
Addresses addresses_in(pid_t pid) {
    return (Addresses){
        .interpreters =
            (uintptr_t)&_PyRuntime + OFFSET(_PyRuntimeState, interpreters.head, runtime_state.interpreters_head),
        .code_type = (uintptr_t)&PyCode_Type,
        .dict_type = (uintptr_t)&PyDict_Type,
        .int_type = (uintptr_t)&PyLong_Type,
        .module_type = (uintptr_t)&PyModule_Type,
        .str_type = (uintptr_t)&PyUnicode_Type,
#if PY_VERSION_HEX < 0x030C0000
        .gil = (uintptr_t)&_PyRuntime.ceval.gil,
        .gil_holder = (uintptr_t)&_PyRuntime.gilstate.tstate_current,
#endif
    };
}
