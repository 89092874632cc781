// The instructions that lanes run together. The active lanes are those of the member mask that
// have not exited.
#pragma once
#include <functional>

#include "transfers.h"

namespace ptx {

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

template <Shuffle mode>
void shuffle(Step& step) {
  Lanes<u32> values, in_range;
  const Mask unsure = step.undefined_input(1) | step.undefined_input(2);
  Mask undefined = unsure;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int b = step.input<u32>(1, lane) & 31, c = step.input<u32>(2, lane);
    const int segment = c >> 8 & 31, first = lane & segment, limit = first | (c & 31 & ~segment);
    const int wanted = mode == Shuffle::kUp          ? lane - b
                       : mode == Shuffle::kDown      ? lane + b
                       : mode == Shuffle::kButterfly ? lane ^ b
                                                     : first | (b & ~segment);
    in_range[lane] = mode == Shuffle::kUp ? wanted >= limit : wanted <= limit;
    const int source = in_range[lane] ? wanted : lane;
    values[lane] = step.input<u32>(0, source);
    undefined |= Mask(has(step.undefined_input(0) | ~step.active, source)) << lane;
  }
  step.undefined = undefined;
  step.output(0, values);
  step.undefined = unsure;
  step.output(1, in_range);
}

// Gives every lane a result that all lanes had a part in.
inline void broadcast(Step& step, u32 result) {
  step.undefined = step.undefined & step.active ? kAllLanes : 0;
  step.output(0, each_lane([=](int) { return result; }));
}

template <class T, class Function>
void define_reduction(Operations& all, const std::string& name, Function) {
  const auto run = [](Step& step) {
    T total = step.input<T>(0, first_lane(step.active));
    const Mask others = step.active & (step.active - 1);
    for_lanes(others, [&](int lane) { total = Function{}(total, step.input<T>(0, lane)); });
    broadcast(step, total);
  };
  all.define("redux.sync." + name, run, Flow::kCollective);
}

template <class Function>
void define_vote(Operations& all, const std::string& name, Function) {
  const auto run = [](Step& step) {
    broadcast(step, Function{}(step.source(0).true_lanes() & step.active, step.active));
  };
  all.define("vote.sync." + name, run, Flow::kCollective);
}

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m, which have eight 16-bit elements.
// Each lane holds two neighbouring elements, of a row or, if transposed, of a column.
template <bool Transposed>
Access matrix_element(const Step& step, int matrix, int lane, int half) {
  int row = lane / 4, column = lane % 4 * 2 + half;
  if (Transposed) std::swap(row, column);
  const Access whole_row = access_at(step, 0, 8 * matrix + row, kShared, 16);
  whole_row.check(step.active == kAllLanes, "a matrix instruction runs after a lane has exited");
  return {whole_row.address + 2 * column, 2, step.first_thread + lane};
}

template <bool Transposed>
void load_matrices(Step& step) {
  Lanes<u32> values[4] = {};
  Mask undefined[4] = {};
  for (int matrix = 0; matrix < step.instruction.output_count; ++matrix) {
    for_lanes(kAllLanes, [&](int lane) {
      for (int half : {0, 1}) {
        const Data data =
            step.memory.shared.load(matrix_element<Transposed>(step, matrix, lane, half));
        values[matrix][lane] |= u32(data.bytes[1] << 8 | data.bytes[0]) << 16 * half;
        if (data.undefined) undefined[matrix] |= Mask(1) << lane;
      }
    });
  }
  for (int matrix = 0; matrix < step.instruction.output_count; ++matrix) {
    step.undefined = undefined[matrix];
    step.output(matrix, values[matrix]);
  }
}

// The matrices are the inputs between the address and the member mask.
template <bool Transposed>
void store_matrices(Step& step) {
  for (int matrix = 0; matrix < step.instruction.input_count - 2; ++matrix) {
    for_lanes(kAllLanes, [&](int lane) {
      for (int half : {0, 1}) {
        const u32 element = step.input<u32>(matrix + 1, lane) >> 16 * half;
        const u32 undefined = has(step.undefined_input(matrix + 1), lane) ? 0b11 : 0;
        step.memory.shared.store(matrix_element<Transposed>(step, matrix, lane, half),
                                 {{uint8_t(element), uint8_t(element >> 8)}, undefined});
      }
    });
  }
}

// Of the collectives, only this one orders accesses to memory.
inline void warp_barrier(Step& step) {
  step.memory.global.order.pass_warp_barrier(step.first_thread, step.active);
}

inline void define_collectives(Operations& all) {
  const auto define = [&](const char* name, auto run) { all.define(name, run, Flow::kCollective); };
  define("bar.warp.sync", warp_barrier);
  define("shfl.sync.up.b32", shuffle<Shuffle::kUp>);
  define("shfl.sync.down.b32", shuffle<Shuffle::kDown>);
  define("shfl.sync.bfly.b32", shuffle<Shuffle::kButterfly>);
  define("shfl.sync.idx.b32", shuffle<Shuffle::kIndex>);
  define("ldmatrix", load_matrices<false>);
  define("ldmatrix.trans", load_matrices<true>);
  define("stmatrix", store_matrices<false>);
  define("stmatrix.trans", store_matrices<true>);

  const auto least = [](auto a, auto b) { return std::min(a, b); };
  const auto most = [](auto a, auto b) { return std::max(a, b); };
  define_reduction<u32>(all, "add.u32", std::plus{});
  define_reduction<s32>(all, "add.s32", std::plus{});
  define_reduction<u32>(all, "min.u32", least);
  define_reduction<s32>(all, "min.s32", least);
  define_reduction<u32>(all, "max.u32", most);
  define_reduction<s32>(all, "max.s32", most);
  define_reduction<u32>(all, "and.b32", std::bit_and{});
  define_reduction<u32>(all, "or.b32", std::bit_or{});
  define_reduction<u32>(all, "xor.b32", std::bit_xor{});

  define_vote(all, "ballot.b32", [](Mask ayes, Mask) { return ayes; });
  define_vote(all, "any.pred", [](Mask ayes, Mask) { return ayes != 0; });
  define_vote(all, "all.pred", [](Mask ayes, Mask voters) { return ayes == voters; });
}

}  // namespace ptx
