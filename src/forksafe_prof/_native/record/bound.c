/* Cheaper bound methods for a context manager. Up to 3.13, each `with` makes two collectable method objects,
 * which takes longer than recording a span. From 3.14 it makes none, and none of this is used. */
#include "record/record.h"

#if PY_VERSION_HEX < 0x030E0000

#define SPARES 16

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *owner, *method; /* the method is the type's, and lasts as long */
} Bound;

typedef struct {
    PyObject_HEAD
    PyObject *method;
} Binder;

static Bound *spares[SPARES];
static int spare_count;

static PyObject *bind_as_usual(PyObject *method, PyObject *owner) {
    return Py_TYPE(method)->tp_descr_get(method, owner, (PyObject *)PyDescr_TYPE(method));
}

static PyObject *bound_call(PyObject *callable, PyObject *const *args, size_t flags, PyObject *keys) {
    Bound *self = (Bound *)callable;
    PyMethodDef *definition = ((PyMethodDescrObject *)self->method)->d_method;
    Py_ssize_t count = PyVectorcall_NARGS(flags);
    if (!keys && definition->ml_flags == METH_NOARGS && !count) return definition->ml_meth(self->owner, NULL);
    if (!keys && definition->ml_flags == METH_FASTCALL)
        return ((PyObject * (*)(PyObject *, PyObject *const *, Py_ssize_t))(void (*)(void))definition->ml_meth)(
            self->owner, args, count);
    PyObject *usual = bind_as_usual(self->method, self->owner);
    if (usual) Py_SETREF(usual, PyObject_Vectorcall(usual, args, (size_t)count, keys));
    return usual;
}

static PyObject *bound_getattro(Bound *self, PyObject *name) {
    PyObject *usual = bind_as_usual(self->method, self->owner);
    if (usual) Py_SETREF(usual, PyObject_GetAttr(usual, name));
    return usual;
}

static void bound_dealloc(Bound *self) {
    PyObject *owner = self->owner;
    if (spare_count < SPARES) spares[spare_count++] = self;
    else PyObject_Free(self);
    Py_DECREF(owner);
}

static PyTypeObject BoundType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.bound_method",
    .tp_basicsize = sizeof(Bound),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Bound, call),
    .tp_call = PyVectorcall_Call,
    .tp_getattro = (getattrofunc)bound_getattro,
    .tp_dealloc = (destructor)bound_dealloc,
};

static PyObject *binder_get(Binder *self, PyObject *owner, PyObject *type) {
    /* The collector must see every reference to an owner that could be in a cycle. */
    if (!owner || !Py_IS_TYPE(owner, PyDescr_TYPE(self->method)) || PyObject_GC_IsTracked(owner))
        return Py_TYPE(self->method)->tp_descr_get(self->method, owner, type);
    Bound *bound = spare_count ? spares[--spare_count] : PyObject_Malloc(sizeof *bound);
    if (!bound) return PyErr_NoMemory();
    PyObject_Init((PyObject *)bound, &BoundType);
    bound->call = bound_call;
    bound->owner = Py_NewRef(owner);
    bound->method = self->method;
    return (PyObject *)bound;
}

static PyTypeObject BinderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.method",
    .tp_basicsize = sizeof(Binder),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_descr_get = (descrgetfunc)binder_get,
};

int bind_cheaply(PyTypeObject *type, const char *name) {
    PyObject *method = PyDict_GetItemString(type->tp_dict, name);
    if (!method || !Py_IS_TYPE(method, &PyMethodDescr_Type)) return 0; /* done at an earlier import */
    Binder *binder =
        type_ready(&BoundType) < 0 || type_ready(&BinderType) < 0 ? NULL : PyObject_New(Binder, &BinderType);
    if (!binder) return -1;
    binder->method = Py_NewRef(method);
    int status = PyDict_SetItemString(type->tp_dict, name, (PyObject *)binder);
    Py_DECREF(binder);
    PyType_Modified(type);
    return status;
}

void bound_forget_interpreter(void) { spare_count = 0; }

#else

int bind_cheaply(PyTypeObject *type, const char *name) { return 0; }

void bound_forget_interpreter(void) {}

#endif
