// The module fourier_act._cpu: chooses a target for the processor, and runs a call on it.
#include "bindings/arguments.h"

#include <string.h>
#include <sys/mman.h>

#include <initializer_list>

#include "cpu/kernel.h"

extern "C" fa::FindKernel fa_find_baseline, fa_find_avx2, fa_find_avx512;
extern "C" fa::FindKernel fa_find_float64, fa_find_float64_avx2, fa_find_float64_avx512;

namespace fa {
namespace {

struct Target {
  const char* name;
  FindKernel* find;
};

struct InstructionSet {
  const char* name;
  Target target, float64_target;
  bool converts_bfloat16;
};

#define FA_TARGET(name) \
  { #name, fa_find_##name }

// Each needs all that the one before it needs.
constexpr InstructionSet kInstructionSets[] = {
    {"baseline", FA_TARGET(baseline), FA_TARGET(float64), false},
#ifdef __x86_64__
    {"avx2", FA_TARGET(avx2), FA_TARGET(float64_avx2), false},
    {"avx512", FA_TARGET(avx512), FA_TARGET(float64_avx512), false},
    {"avx512_bf16", FA_TARGET(avx512), FA_TARGET(float64_avx512), true},
#endif
};

int count_supported() {
#ifdef __x86_64__
  // Every processor with these two also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) {
    return 2;
  }
  return __builtin_cpu_supports("avx512bf16") ? 4 : 3;
#else
  return 1;
#endif
}

CallReader reader;
decltype(Machine::parallel_for) parallel_for;
const InstructionSet* chosen;

// A large fresh output costs more in page faults than in arithmetic, unless its pages are huge.
void advise_huge_pages(const Call& call, int64_t elements) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t bytes = elements * (call.dtype == kFloat64 ? 8 : call.dtype == kFloat32 ? 4 : 2);
  if (bytes < 2 * kHugePage) return;
  for (void* result : {call.value, call.dx, call.dup}) {
    const uintptr_t begin = (uintptr_t(result) + kHugePage - 1) & -kHugePage;
    const uintptr_t end = (uintptr_t(result) + bytes) & -kHugePage;
    if (result) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

// `entry`, if not null, maps a target's name to the address of a FindKernel to use in its place.
PyObject* run_call(PyObject* entry, PyObject* const* arguments, Py_ssize_t count) {
  Call call;
  if (!reader.read(arguments, count, call)) return nullptr;
  const Machine machine{parallel_for, chosen->converts_bfloat16};
  Target target = call.dtype == kFloat64 ? chosen->float64_target : chosen->target;
  if (entry) {
    PyObject* address = PyObject_CallFunction(entry, "s", target.name);
    if (!address) return nullptr;
    target.find = reinterpret_cast<FindKernel*>(PyLong_AsVoidPtr(address));
    Py_DECREF(address);
  }
  const Kernel kernel = target.find(call);
  if (!kernel) return PyErr_Format(PyExc_ValueError, "no CPU kernel is named %s", call.functor);

  const bool selects = !call.grad && !strcmp(call.functor, "maxout");
  bool succeeded;
  Py_BEGIN_ALLOW_THREADS;
  advise_huge_pages(call, call.outer * (selects ? 1 : call.channels) * call.inner);
  succeeded = kernel(call, machine);
  Py_END_ALLOW_THREADS;
  if (!succeeded) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return run_call(nullptr, arguments, count);
}

PyObject* run_with(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return run_call(count ? arguments[0] : nullptr, arguments + 1, count - 1);
}

PyObject* set_parallel_for(PyObject*, PyObject* address) {
  parallel_for = reinterpret_cast<decltype(parallel_for)>(PyLong_AsVoidPtr(address));
  if (PyErr_Occurred()) return nullptr;
  Py_RETURN_NONE;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(count_supported());
  for (int i = 0; names && i < count_supported(); ++i) {
    PyTuple_SetItem(names, i, PyUnicode_FromString(kInstructionSets[i].name));
  }
  return names;
}

PyObject* instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(chosen->name); }

PyObject* float32_target(PyObject*, PyObject*) { return PyUnicode_FromString(chosen->target.name); }

PyObject* set_instruction_set(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  if (!text) return nullptr;
  for (int i = 0; i < count_supported(); ++i) {
    if (strcmp(text, kInstructionSets[i].name)) continue;
    chosen = &kInstructionSets[i];
    Py_RETURN_NONE;
  }
  return PyErr_Format(PyExc_ValueError, "this processor cannot run %s", text);
}

PyMethodDef methods[] = {
    {"run", PyCFunction(reinterpret_cast<void*>(run)), METH_FASTCALL, nullptr},
    {"run_with", PyCFunction(reinterpret_cast<void*>(run_with)), METH_FASTCALL, nullptr},
    {"set_parallel_for", set_parallel_for, METH_O, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"instruction_set", instruction_set, METH_NOARGS, nullptr},
    {"set_instruction_set", set_instruction_set, METH_O, nullptr},
    {"float32_target", float32_target, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fourier_act._cpu", nullptr, -1, methods};

}  // namespace
}  // namespace fa

PyMODINIT_FUNC PyInit__cpu() {
  if (!fa::reader.initialise()) return nullptr;
  fa::chosen = &fa::kInstructionSets[fa::count_supported() - 1];
  PyObject* module = PyModule_Create(&fa::definition);
  if (module && PyModule_AddStringConstant(module, "source_hash", FA_SOURCE_HASH) < 0) {
    Py_CLEAR(module);
  }
  return module;
}
