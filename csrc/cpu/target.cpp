// All the CPU kernels of one target (fourier_act/toolchain.py), behind the one symbol FA_ENTRY.
// With FA_GENERATED_ONLY it holds a user's own activation and nothing else.

// With 16 registers, these keep the interleaved vectors in step, which is worth a few percent.
// Before GCC 12 the pragma would discard the command line's options.
#if __GNUC__ >= 12 && !defined(__clang__) && defined(__AVX2__) && !defined(__AVX512F__)
#pragma GCC optimize("schedule-insns", "sched-pressure", "no-tree-ter")
#endif

#include "cpu/columns.h"
#include "cpu/maxout.h"
#include "cpu/panels.h"
#include "cpu/rows.h"
#include "cpu/runs.h"
#include "cpu/staged_gate.h"
#include "functors/all.h"

namespace fa {
namespace {

bool by_column(const Call& call) {
  // With few rows, spreading the parameters over the columns costs more than the tails of runs.
  const bool short_runs = call.inner < smaller(kMinRun, 8 * call.outer);
  return call.dx_sums || call.dup_sums || (call.per_channel && short_runs);
}

bool walk(const Job& job) {
  if (job.call.rows) return job.call.channels > 1 ? walk_panels(job) : walk_rows(job);
  return by_column(job.call) ? ColumnWalk(job).run() : walk_runs(job);
}

bool walk_staged(Job job, Loops (*choose)(const Call&, Format, bool)) {
  const StagedGate gate = staged_gate(job.call, choose, by_column(job.call));
  job.whole.gate = &gate, job.loops = {staged_loop, staged_loop};
  return walk(job);
}

// Whether a functor also derives constants from its table, which hold for all channels.
template <class Functor, class = void>
constexpr bool kInspects = false;
template <class Functor>
constexpr bool kInspects<Functor, decltype(void(&Functor::template inspect<Scalar>))> = true;

template <class Functor>
bool run(const Call& call, const Machine& machine) {
  static_assert(Functor::max_width + kTermCount<Functor> <= kMaxWidth);
  const Loops loops = choose_loops<Functor>(call, format_of(call.dtype, machine), by_column(call));
  Job job(call, machine, loops, Functor::noisy);
  Functor::prepare(call.constants, job.whole.constants);
  if constexpr (kTermCount<Functor> > 0)
    job.terms = Functor::term_count, job.append_terms = append_terms<Functor>;
  if constexpr (kInspects<Functor>) {
    const int64_t rows = call.per_channel ? call.channels : 1;
    Functor::inspect(call.sizes, job.parameters(0), rows, job.whole.constants);
  }
  return is_staged(call) ? walk_staged(job, choose_loops<Functor>) : walk(job);
}

template <class... Functors>
Kernel find(FunctorList<Functors...>, const Call& call) {
  struct Entry {
    const char* name;
    bool (*accepts)(Sizes);
    Kernel kernel;
  };
  static constexpr Entry kEntries[] = {{Functors::name, Functors::accepts, run<Functors>}...};
  for (const Entry& entry : kEntries) {
    if (*entry.name == *call.functor && !strcmp(entry.name, call.functor) &&
        entry.accepts(call.sizes)) {
      return entry.kernel;
    }
  }
  return nullptr;
}

}  // namespace
}  // namespace fa

extern "C" __attribute__((visibility("default"))) fa::Kernel FA_ENTRY(const fa::Call& call) {
#ifndef FA_GENERATED_ONLY
  if (const fa::Kernel kernel = fa::find(fa::HandWrittenFunctors{}, call)) return kernel;
  if (!strcmp(call.functor, "maxout")) return fa::run_maxout;
#endif
  return fa::find(fa::GeneratedFunctors{}, call);
}
