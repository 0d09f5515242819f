/* Reads the interpreter's own frames, for exact calls. Unlike frame objects, they cost nothing to look at. */
#include "cpython/private.h"

static _PyInterpreterFrame *frame_of(PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030D0000
    return thread->current_frame;
#else
    return thread->cframe->current_frame;
#endif
}

void *frame_own(void) { return frame_of(PyThreadState_Get()); }

/* This thread's frame, if it is the one that an event is about: by its frame object on 3.11, and then by its code.
 * Cython sends events for compiled functions, which have none. */
Running frame_running(PyThreadState *thread, const void *subject) {
    _PyInterpreterFrame *frame = frame_of(thread);
    if (!frame) return (Running){NULL};
    PyCodeObject *code = frame_code(frame);
    const void *own = PY_VERSION_HEX < 0x030C0000 ? (void *)frame->frame_obj : (void *)code;
    return (Running){own == subject ? (void *)frame : NULL, code};
}

void *frame_first_complete(void *start) {
    _PyInterpreterFrame *frame = start;
    while (frame && _PyFrame_IsIncomplete(frame)) frame = frame->previous;
    return (void *)frame;
}

void *frame_top(PyThreadState *thread) { return frame_first_complete((void *)frame_of(thread)); }

void *frame_caller(void *frame) { return frame_first_complete((void *)((_PyInterpreterFrame *)frame)->previous); }

PyCodeObject *frame_code(void *frame) {
#if PY_VERSION_HEX >= 0x030D0000
    return _PyFrame_GetCode(frame);
#else
    return ((_PyInterpreterFrame *)frame)->f_code;
#endif
}
