// The module fourier_act._cuda. The caller makes the tensors' device current first.
#include "bindings/arguments.h"
#include "cuda/api.h"

namespace fa {
namespace {

CallReader reader;

// A tensor of `size` bytes from `allocate`, and its address. Null, with an error set, on failure.
PyObject* new_workspace(PyObject* allocate, PyObject* x, size_t size, void*& address) {
  PyObject* tensor = PyObject_CallFunction(allocate, "On", x, Py_ssize_t(size));
  if (!tensor) return nullptr;
  if (PyObject* number = PyObject_CallMethod(tensor, "data_ptr", nullptr)) {
    address = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
  }
  if (PyErr_Occurred()) Py_CLEAR(tensor);
  return tensor;
}

PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  Call call;
  if (!reader.read(arguments + 2, count - 2, call)) return nullptr;
  void* stream = PyLong_AsVoidPtr(arguments[0]);
  if (PyErr_Occurred()) return nullptr;

  PyObject* workspace = nullptr;
  void* address = nullptr;
  if (const size_t size = gpu::workspace_size(call)) {
    workspace = new_workspace(arguments[1], arguments[4], size, address);
    if (!workspace) return nullptr;
  }
  // A launch waits when the stream's queue is full.
  PyThreadState* thread = PyEval_SaveThread();
  const gpu::Error error = gpu::run(call, address, stream);
  PyEval_RestoreThread(thread);
  // torch hands the memory on only to work that is queued later on this stream.
  Py_XDECREF(workspace);
  if (error) {
    return PyErr_Format(PyExc_RuntimeError, "the CUDA kernel of %s did not launch: %s",
                        call.functor, error);
  }
  Py_RETURN_NONE;
}

PyObject* probe(PyObject*, PyObject*) { return Py_BuildValue("z", gpu::probe()); }

PyObject* has_functor(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  return text ? PyBool_FromLong(gpu::has_functor(text)) : nullptr;
}

PyMethodDef methods[] = {
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)), METH_FASTCALL,
     "run(stream, allocate, *arguments): queue a forward or a backward pass. allocate(x, size) "
     "returns a tensor of that many bytes on x's device."},
    {"probe", probe, METH_NOARGS, "Why the current device cannot run the kernels, or None."},
    {"has_functor", has_functor, METH_O, "Whether the library was built with this functor."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", "The CUDA kernels.", -1, methods};

}  // namespace
}  // namespace fa

PyMODINIT_FUNC PyInit__cuda() {
  if (!fa::reader.initialise()) return nullptr;
  PyObject* module = PyModule_Create(&fa::definition);
  if (module && (PyModule_AddStringConstant(module, "source_hash", FA_SOURCE_HASH) < 0 ||
                 PyModule_AddStringConstant(module, "architectures", FA_ARCHITECTURES) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
