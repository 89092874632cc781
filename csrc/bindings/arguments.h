// Reads a Call from the arguments that fourier_act.backends.kernel_backend passes to a kernel.
// Only Python's stable ABI is used, and no torch header.
#pragma once
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "call.h"

namespace fa {
namespace {

// (op, layout, x, table, up, seed), then the output, or grad and the six Gradients.
constexpr Py_ssize_t kForwardArguments = 7, kBackwardArguments = 13;

class CallReader {
 public:
  // Once, when the module is imported. False, with a Python error set, on failure.
  bool initialise() {
    PyObject* torch = PyImport_ImportModule("torch");
    if (!torch) return false;
    const char* names[] = {"float16", "bfloat16", "float32", "float64"};
    for (int i = 0; i < 4; ++i) dtypes_[i] = PyObject_GetAttrString(torch, names[i]);
    Py_DECREF(torch);
    data_ptr_ = PyUnicode_InternFromString("data_ptr");
    dtype_ = PyUnicode_InternFromString("dtype");
    shape_ = PyUnicode_InternFromString("shape");
    return !PyErr_Occurred();
  }

  // False, with a Python error set, on failure. `call` borrows from the arguments.
  bool read(PyObject* const* arguments, Py_ssize_t count, Call& call) const {
    if (count != kForwardArguments && count != kBackwardArguments) {
      PyErr_SetString(PyExc_TypeError, "wrong number of arguments for a kernel");
      return false;
    }
    call = Call{};
    if (!read_op(arguments[0], call) || !read_layout(arguments[1], call) ||
        !read_dtype(arguments[2], call) || !read_table_shape(arguments[3], call)) {
      return false;
    }
    void* pointers[kBackwardArguments] = {};
    for (Py_ssize_t i = 2; i < count; ++i) {
      if (!read_pointer(arguments[i], pointers[i])) return false;
    }
    call.x = pointers[2], call.table = pointers[3], call.up = pointers[4];
    call.seed = static_cast<const int64_t*>(pointers[5]);
    if (count == kForwardArguments) {
      call.value = pointers[6];
    } else {
      call.grad = pointers[6], call.dx = pointers[7], call.dtable = pointers[8];
      call.dup = pointers[9], call.value = pointers[10];
      call.dx_sums = pointers[11], call.dup_sums = pointers[12];
    }
    return true;
  }

 private:
  // Tuples are read item by item: parsing a format would take a third of a small call.
  static bool has_length(PyObject* tuple, Py_ssize_t least, Py_ssize_t most) {
    const Py_ssize_t length = PyTuple_Size(tuple);
    if (length >= least && length <= most) return true;
    PyErr_SetString(PyExc_TypeError, "a kernel's argument is not a tuple of the right length");
    return false;
  }

  static int64_t integer(PyObject* tuple, Py_ssize_t index) {
    return index < PyTuple_Size(tuple) ? PyLong_AsLongLong(PyTuple_GetItem(tuple, index)) : 0;
  }

  static double real(PyObject* tuple, Py_ssize_t index) {
    return PyFloat_AsDouble(PyTuple_GetItem(tuple, index));
  }

  static bool read_op(PyObject* op, Call& call) {
    enum { kName, kSizes, kConstants, kAxis, kRows, kCentering, kDropout, kPacked, kFirst, kClamp };
    if (!has_length(op, kClamp + 1, kClamp + 1)) return false;
    PyObject *sizes = PyTuple_GetItem(op, kSizes), *constants = PyTuple_GetItem(op, kConstants);
    if (!has_length(sizes, 0, 3) || !has_length(constants, 0, kMaxConstants)) return false;
    call.sizes = {int(integer(sizes, 0)), int(integer(sizes, 1)), int(integer(sizes, 2))};
    for (Py_ssize_t i = 0; i < PyTuple_Size(constants); ++i) call.constants[i] = real(constants, i);
    call.rows = Rows(integer(op, kRows));
    call.centering = real(op, kCentering);
    const double dropout = real(op, kDropout);
    call.dropout = dropout > 0;
    call.drop_threshold = uint32_t(dropout * 65536 + 0.5);
    call.keep_scale = dropout < 1 ? 1 / (1 - dropout) : 0;
    call.packed = Packed(integer(op, kPacked)), call.first = integer(op, kFirst);
    if (!read_clamp(PyTuple_GetItem(op, kClamp), call)) return false;
    call.functor = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(op, kName), nullptr);
    return !PyErr_Occurred();
  }

  static bool read_clamp(PyObject* limits, Call& call) {
    call.clamped = PyTuple_Size(limits) != 0;
    if (!call.clamped) return true;
    if (!has_length(limits, 5, 5)) return false;
    call.clamp = {real(limits, 0), real(limits, 1), real(limits, 2), real(limits, 3),
                  real(limits, 4)};
    return true;
  }

  static bool read_layout(PyObject* layout, Call& call) {
    int64_t* const fields[] = {&call.outer,    &call.channels,  &call.inner,
                               &call.x_stride, &call.up_stride, &call.grad_stride};
    constexpr Py_ssize_t kFields = sizeof(fields) / sizeof(*fields);
    if (!has_length(layout, kFields, kFields)) return false;
    for (Py_ssize_t i = 0; i < kFields; ++i) *fields[i] = integer(layout, i);
    return !PyErr_Occurred();
  }

  bool read_dtype(PyObject* x, Call& call) const {
    PyObject* dtype = PyObject_GetAttr(x, dtype_);
    if (!dtype) return false;
    int index = 0;
    while (index < 4 && dtypes_[index] != dtype) ++index;
    Py_DECREF(dtype);
    if (index == 4) PyErr_SetString(PyExc_TypeError, "x has no floating dtype");
    call.dtype = DType(index);
    return index < 4;
  }

  bool read_table_shape(PyObject* table, Call& call) const {
    if (table == Py_None) return true;
    PyObject* shape = PyObject_GetAttr(table, shape_);
    if (!shape) return false;
    const bool valid = has_length(shape, 1, 2);
    call.per_channel = PyTuple_Size(shape) == 2;
    if (valid) call.width = int(integer(shape, call.per_channel));
    Py_DECREF(shape);
    return valid;
  }

  bool read_pointer(PyObject* tensor, void*& pointer) const {
    if (tensor == Py_None) return true;
    PyObject* address = PyObject_CallMethodObjArgs(tensor, data_ptr_, nullptr);
    if (!address) return false;
    pointer = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    if (!pointer) PyErr_SetString(PyExc_RuntimeError, "a tensor's storage has been freed");
    return pointer;
  }

  PyObject *dtypes_[4], *data_ptr_, *dtype_, *shape_;
};

}  // namespace
}  // namespace fa
