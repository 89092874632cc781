// What Python hands to the machine. machine.py declares the same structures.
#pragma once
#include <cstdint>

namespace ptx {

enum Space : int32_t { kGeneric, kGlobal, kShared, kLocal, kParameter };
enum Rounding : int32_t { kNearest, kTowardZero, kDown, kUp };
// A comparison holds if it has the bit of the way in which its operands are related.
enum Relation : int32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// The registers that every kernel has. Those of three dimensions take three numbers.
enum SpecialRegister : int32_t {
  kSink,
  kLane,
  kThread,
  kBlock = kThread + 3,
  kBlockSize = kBlock + 3,
  kGridSize = kBlockSize + 3,
};

struct Type {
  int32_t bits, is_signed;
};

struct Modifiers {
  int32_t operation;  // its place in the table of operations
  Type type, source_type;
  Space space;
  Rounding rounding;
  int32_t to_integral, flush, saturate, relations, non_coherent;
};

// Every operand is a register, since constants have registers of their own.
struct Instruction {
  Modifiers modifiers;
  int32_t guard, guard_negated;  // an instruction with no guard has kSink
  int32_t output_count, outputs[4];
  int32_t input_count, inputs[6];
  int32_t offsets[2];  // of the addresses among the inputs, or else a branch's target
};

struct Constant {
  uint64_t index, value;
};

struct Region {
  uint64_t begin, end, writable;
};

template <class T>
struct List {
  const T* items;
  uint64_t size;

  const T* begin() const { return items; }
  const T* end() const { return items + size; }
};

struct Launch {
  List<Instruction> code;
  List<Constant> constants;
  List<uint8_t> parameters;
  List<Region> regions;
  uint64_t registers, shared_bytes, local_bytes;
  uint64_t grid[3], block[3];
  uint64_t first_block;  // The blocks before it do not run.
  uint64_t reversed;     // the order of blocks and of warps
  uint64_t error_seed;   // picks the direction in which each approximation errs
  uint64_t patience;     // the instructions after which a block counts as hung
};

struct Outcome {
  const char* fault;  // null if there was none
  uint64_t instruction, block, thread;
  uint64_t global_loads[17];  // by their size in bytes
};

// Thrown where a GPU would fault or hang, or where the ISA leaves the result undefined.
struct Fault {
  const char* what;
  int thread;
};

}  // namespace ptx
