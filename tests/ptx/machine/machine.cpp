// The functions that machine.py calls, from one thread at a time.
#include "approximations.h"
#include "bits.h"
#include "block.h"
#include "collectives.h"
#include "conversions.h"
#include "floats.h"

namespace ptx {
namespace {

const Operations operations = [] {
  Operations all;
  all.define("bra", nullptr, Flow::kBranch);
  all.define("exit", nullptr, Flow::kExit);
  all.define("bar.sync", nullptr, Flow::kBarrier);
  define_integers(all);
  define_bits(all);
  define_floats(all);
  define_approximations(all);
  define_conversions(all);
  define_transfers(all);
  define_collectives(all);
  return all;
}();

GlobalMemory global;

void run_blocks(const Launch& launch, Outcome& outcome) {
  Block block(launch, operations, global, outcome);
  const u64 end = launch.grid[0] * launch.grid[1] * launch.grid[2];
  for (u64 i = launch.first_block; i < end; ++i) {
    outcome.block = launch.reversed ? end - 1 - (i - launch.first_block) : i;
    block.run(outcome.block);
  }
}

}  // namespace

// Null after the last one.
extern "C" const char* operation_name(u64 index) {
  return index < operations.size() ? operations[index].name.c_str() : nullptr;
}

extern "C" void run(const Launch* launch, Outcome* outcome) {
  // The process may have been told to flush subnormals.
  std::fenv_t environment;
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  try {
    run_blocks(*launch, *outcome);
  } catch (const Fault& fault) {
    outcome->fault = fault.what, outcome->thread = fault.thread;
  }
  std::fesetenv(&environment);
}

extern "C" u64 bytes_written(u64 begin, u64 end) { return global.bytes_written(begin, end); }
extern "C" void forget_writes() { global = {}; }

}  // namespace ptx
