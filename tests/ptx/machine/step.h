// What an operation sees: one instruction, and the lanes of one warp that run it.
#pragma once
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lanes.h"
#include "memory.h"

namespace ptx {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

template <class T>
using BitsOf =
    std::conditional_t<sizeof(T) == 8, u64, std::conditional_t<sizeof(T) == 4, u32, u16>>;

// The low bits of `value`, extended to 64 as `type` says.
inline u64 extended(u64 value, Type type) {
  const int spare = 64 - type.bits;
  return type.is_signed ? u64(s64(value << spare) >> spare) : value << spare >> spare;
}

// A compiler may compute with a value that nothing defined, if it then drops the result. So such
// lanes are only tracked, and the fault comes when one decides an address, a guard or a result.
struct Registers {
  Register* values;
  Mask* undefined;
};

struct Step {
  const Instruction& instruction;
  const Modifiers& modifiers;
  Registers registers;
  Mask active;
  int first_thread;
  Memory& memory;
  u64 error_seed;
  Mask undefined;  // the lanes whose results are; at first, those with any undefined input

  const Register& source(int i) const { return registers.values[instruction.inputs[i]]; }
  Mask undefined_input(int i) const { return registers.undefined[instruction.inputs[i]]; }

  template <class T>
  T input(int i, int lane) const {
    return std::bit_cast<T>(source(i).get<BitsOf<T>>(lane));
  }

  template <class T>
  void output(int i, const Lanes<T>& values) {
    const int index = instruction.outputs[i];
    registers.values[index].set(std::bit_cast<Lanes<BitsOf<T>>>(values), active);
    registers.undefined[index] = (registers.undefined[index] & ~active) | (undefined & active);
  }

  // Writes `function` of the inputs. It runs for idle lanes too, so no value may make it trap.
  template <class... Inputs, class Function>
  void map(Function function) {
    [&]<int... I>(std::integer_sequence<int, I...>) {
      output(0, each_lane([&](int lane) { return function(input<Inputs>(I, lane)...); }));
    }(std::make_integer_sequence<int, sizeof...(Inputs)>{});
  }

  void forbid(Mask lanes, const char* fault) const {
    if (lanes & active) throw Fault{fault, first_thread + first_lane(lanes & active)};
  }
};

enum class Flow {
  kPlain,
  kBranch,
  kExit,
  kBarrier,
  kCollective,  // It waits for the lanes that its last input names, and then runs for all of them.
};

struct Operation {
  std::string name;
  void (*run)(Step&);
  Flow flow = Flow::kPlain;
};

struct Operations : std::vector<Operation> {
  void define(std::string name, void (*run)(Step&), Flow flow = Flow::kPlain) {
    push_back({std::move(name), run, flow});
  }

  // An operation that is a function of each lane's inputs.
  template <class... Inputs, class Function>
  void define_map(std::string name, Function) {
    define(std::move(name), [](Step& step) { step.map<Inputs...>(Function{}); });
  }
};

template <class T>
u32 compare(T a, T b, int relations) {
  const int relation = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
  return (relation & relations) != 0;
}

}  // namespace ptx
