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

/* No header has asyncio's structs: see Modules/_asynciomodule.c. reader_kinds.c holds these sizes against the types'.
 */
static void find_task_fields(void) {
    const size_t word = sizeof(void *), head = sizeof(PyObject);
#if PY_VERSION_HEX < 0x030D0000
    layout.task.state = head + 9 * word;
    layout.task.waiter = layout.task.future_size = head + 14 * word;
    layout.task.size = layout.task.waiter + 6 * word;
    layout.task.running_loop = offsetof(PyThreadState, dict);
#else
    layout.task.state = head + (PY_VERSION_HEX < 0x030E0000 ? 10 : 11) * word;
    layout.task.future_size = layout.task.state + word;
    layout.task.waiter = layout.task.future_size + word;
    layout.task.size = layout.task.node = layout.task.waiter + 4 * word;
    /* The private part of a state lies after the public one, which grows between patch releases. */
    size_t growth = (size_t)_PyRuntime.debug_offsets.thread_state.size - sizeof(PyThreadState);
    layout.task.running_loop = offsetof(_PyThreadStateImpl, asyncio_running_loop) + growth;
#endif
#if PY_VERSION_HEX >= 0x030E0000
    layout.task.ring = offsetof(_PyThreadStateImpl, asyncio_tasks_head) + growth;
    layout.task.size += sizeof(struct llist_node);
#endif
#ifdef Py_GIL_DISABLED
    layout.task.size += PY_VERSION_HEX >= 0x030E0000 ? word : 0;
#endif
}

static void find_suspended_fields(void) {
#if PY_VERSION_HEX >= 0x030E0000
    layout.task.frame = OFFSET(PyGenObject, gi_iframe, gen_object.gi_iframe);
    layout.task.frame_state = OFFSET(PyGenObject, gi_frame_state, gen_object.gi_frame_state);
    layout.task.stack_top = OFFSET(_PyInterpreterFrame, stackpointer, interpreter_frame.stackpointer);
#else
    layout.task.frame = offsetof(PyGenObject, gi_iframe);
    layout.task.frame_state = offsetof(PyGenObject, gi_frame_state);
    layout.task.stack_top = offsetof(_PyInterpreterFrame, stacktop);
#endif
    layout.task.frame_of_object = offsetof(PyFrameObject, f_frame);
    layout.task.created = FRAME_CREATED, layout.task.executing = FRAME_EXECUTING;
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
    find_task_fields();
    find_suspended_fields();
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
        .list_type = (uintptr_t)&PyList_Type,
        .tuple_type = (uintptr_t)&PyTuple_Type,
        .set_type = (uintptr_t)&PySet_Type,
        .weak_reference_type = (uintptr_t)&_PyWeakref_RefType,
        .function_type = (uintptr_t)&PyFunction_Type,
        .frame_type = (uintptr_t)&PyFrame_Type,
        .cell_type = (uintptr_t)&PyCell_Type,
        .coroutine_type = (uintptr_t)&PyCoro_Type,
        .generator_type = (uintptr_t)&PyGen_Type,
        .async_generator_type = (uintptr_t)&PyAsyncGen_Type,
        .none = (uintptr_t)Py_None,
#if PY_VERSION_HEX < 0x030C0000
        .gil = (uintptr_t)&_PyRuntime.ceval.gil,
        .gil_holder = (uintptr_t)&_PyRuntime.gilstate.tstate_current,
#endif
    };
}
