// The walk for parameters or sums that change from one element of a row to the next.
// A task is a tile of columns over a chunk of rows.
#pragma once
#include "cpu/job.h"

namespace fa {
namespace {

// Channels with fewer adjacent elements than this are walked by column.
constexpr int64_t kMinRun = 8 * kBlock;
constexpr int64_t kRunRows = kMaxRun * kInterleave;
// The most that a tile's parameters and sums take, so that they stay in the second-level cache.
constexpr int64_t kTileBytes = 1 << 18;
constexpr int64_t kEnoughTasks = 16;

class ColumnWalk {
 public:
  explicit ColumnWalk(const Job& job)
      : job_(job),
        call_(job.call),
        table_slots_(call_.dtable ? call_.width : 0),
        slots_(table_slots_ + !!call_.dx_sums + !!call_.dup_sums) {
    const int64_t fold = rows_to_fold();
    for (Operand& operand : job_.whole.operands) operand.gap *= fold;
    rows_ = call_.outer / fold;
    cells_ = call_.channels * fold;
    columns_ = cells_ * call_.inner;

    // Enough rows that the partial sums are under a tenth of a 16-bit input.
    const int64_t least_rows = larger(kTaskElements / columns_, parts(48 * slots_, call_.inner));
    chunks_ = larger(1, rows_ / larger(least_rows, 64));
    chunks_ -= chunks_ > 2 && chunks_ % 2;  // an even number divides better between threads
    chunk_rows_ = parts(parts(rows_, chunks_), kInterleave) * kInterleave;
    chunks_ = parts(rows_, chunk_rows_);

    // Whole rows are up to twice as fast as pieces, whose prefetches run past their ends.
    const int64_t per_column = sizeof(Scalar) * larger(1, slots_ + table_step());
    const int64_t for_tasks = larger(kMaxDraws, parts(columns_, parts(kEnoughTasks, chunks_)));
    const int64_t fitting = kTileBytes / per_column / kLanes * kLanes;
    const int64_t widest = smaller(fitting, call_.seed ? kMaxDraws : for_tasks);
    tiles_ = parts(cells_, larger(1, widest / call_.inner));
    tiles_ += tiles_ > 1 && tiles_ * chunks_ % 2;
    tile_cells_ = parts(cells_, tiles_);
    if (call_.inner == 1) tile_cells_ = parts(tile_cells_, kLanes) * kLanes;
    tiles_ = parts(cells_, tile_cells_);
  }

  bool run() {
    Scratch<double> partial(chunks_ * slots_ * cells_);
    if (partial.failed()) return false;
    const int64_t task_elements = smaller(rows_, chunk_rows_) * tile_cells_ * call_.inner;
    const auto walk = [&](int64_t begin, int64_t end) {
      return run_tasks(begin, end, partial.data());
    };
    if (!in_parallel(job_.machine, tiles_ * chunks_, task_elements, walk)) return false;
    finish(partial.data());
    return true;
  }

 private:
  // A row's last vector ends where the row does, and so computes some columns a second time.
  static int64_t last_start(int64_t columns) { return larger(0, columns - kLanes); }

  int table_step() const { return call_.per_channel ? job_.entry_size() : 0; }

  // Narrow contiguous rows, such as three colour channels, are walked several as one.
  int64_t rows_to_fold() const {
    const int64_t row = call_.channels * call_.inner;
    for (const Operand& operand : job_.whole.operands) {
      if (operand && operand.gap != row) return 1;
    }
    int64_t fold = row < 128 ? larger(1, smaller(512 / row, call_.outer / kInterleave)) : 1;
    while (call_.outer % fold) --fold;
    return fold;
  }

  bool run_tasks(int64_t begin, int64_t end, double* partial) const {
    const int64_t vectors = parts(tile_cells_ * call_.inner, kLanes);
    const int64_t table_size = job_.entry_size() * (call_.per_channel ? vectors : 1);
    const int64_t noise_size = call_.seed ? 2 * kInterleave * kMaxDraws / kLanes : 0;
    Scratch<Vector> scratch(table_size + vectors * slots_ + noise_size);
    if (scratch.failed()) return false;
    Vector *table = scratch.data(), *sums = table + table_size, *noise = sums + vectors * slots_;

    Strip strip = job_.whole;
    strip.step = kLanes;
    strip.table = table, strip.table_step = table_step();
    strip.sums_step = slots_;
    strip.table_sums = call_.dtable ? sums : nullptr;
    strip.dx_sums = call_.dx_sums ? sums + table_slots_ : nullptr;
    strip.dup_sums = call_.dup_sums ? sums + slots_ - 1 : nullptr;

    // Tasks are numbered along the rows, or one thread's prefetches would take the lines that
    // another is writing. They run tile by tile, so that each table is filled once.
    for (int64_t first = begin; first < smaller(end, begin + tiles_); ++first) {
      const int64_t first_cell = first % tiles_ * tile_cells_;
      const int64_t cells = smaller(tile_cells_, cells_ - first_cell);
      fill_table(table, first_cell, cells);
      for (int64_t task = first; task < end; task += tiles_) {
        const int64_t chunk = task / tiles_, last_row = smaller(rows_, (chunk + 1) * chunk_rows_);
        double* totals = partial + chunk * slots_ * cells_ + first_cell;
        for (int j = 0; j < slots_; ++j) memset(totals + j * cells_, 0, cells * sizeof(double));
        for (int64_t row = chunk * chunk_rows_; row < last_row; row += kRunRows) {
          memset(sums, 0, vectors * slots_ * sizeof(Vector));
          walk_run(strip, noise, row, smaller(kRunRows, last_row - row), first_cell, cells);
          flush(sums, totals, cells);
        }
      }
    }
    return true;
  }

  // A block's rows are far apart, so that each of them moves on through adjacent memory.
  void walk_run(Strip& strip, Vector* noise, int64_t row, int64_t rows, int64_t first_cell,
                int64_t cells) const {
    const int64_t column = first_cell * call_.inner, columns = cells * call_.inner;
    const int64_t apart = rows / kInterleave;
    for (int64_t i = 0; i < apart; ++i) walk_rows(strip, noise, row + i, apart, column, columns);
    for (int64_t i = apart * kInterleave; i < rows; ++i)
      walk_rows(strip, noise, row + i, 0, column, columns);
  }

  // The table holds, for each vector of columns, one vector for each parameter and term.
  void fill_table(Vector* table, int64_t first_cell, int64_t cells) const {
    if (!call_.per_channel) return job_.fill_entry(table, 0);
    const int width = call_.width;
    const int64_t inner = call_.inner, channels = call_.channels;
    const Scalar* const parameters = job_.parameters(0);
    const int64_t columns = cells * inner;
    for (int64_t column = 0; column < columns; column += kLanes, table += table_step()) {
      const int64_t start = smaller(column, last_start(columns));
      int64_t channel = (first_cell + start / inner) % channels, repeats = start % inner;
      const Scalar* rows[kLanes];
      for (const Scalar*& row : rows) {
        row = parameters + channel * width;
        if (++repeats == inner) repeats = 0, channel = channel + 1 < channels ? channel + 1 : 0;
      }
      for (int j = 0; j < width; ++j) {
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) scalars(table + j)[lane] = rows[lane][j];
      }
      job_.complete_entry(table);
    }
  }

  // Walks kInterleave rows that are this many `apart`; with 0, a single row.
  void walk_rows(Strip& strip, Vector* noise, int64_t row, int64_t apart, int64_t first_column,
                 int64_t columns) const {
    job_.seek(strip, row, first_column);
    for (Operand& operand : strip.operands) operand.gap *= apart;
    strip.one_row = !apart;
    job_.draw(strip, noise, row * columns_ + first_column, apart ? kInterleave : 1, columns,
              apart ? kMaxDraws : 0, apart * columns_);
    if (columns >= kLanes) {
      strip.count = parts(columns, kLanes), strip.last = last_start(columns);
      return (strip.one_row && slots_ ? job_.loops.any : job_.loops.whole)(strip);
    }
    int valid[kInterleave];
    for (int& lanes : valid) lanes = columns;
    strip.count = 0;
    job_.run_partial(strip, valid);
  }

  void flush(const Vector* sums, double* totals, int64_t cells) const {
    const int64_t inner = call_.inner, slots = slots_, last = last_start(cells * inner);
    for (int j = 0; j < slots; ++j, totals += cells_) {
      int64_t column = 0;
      for (; inner == 1 && column + kLanes <= cells; column += kLanes) {
        add_widened(totals + column, sums[column / kLanes * slots + j]);
      }
      for (int64_t cell = column; cell < cells; ++cell) {
        double total = totals[cell];
        for (int64_t i = 0; i < inner; ++i, ++column) {
          const int64_t vector = uint64_t(column) / kLanes;
          total += scalars(sums + vector * slots + j)[column - smaller(vector * kLanes, last)];
        }
        totals[cell] = total;
      }
    }
  }

  static void add_to(double* totals, const double* more, int64_t count) {
    constexpr int kEach = sizeof(F64) / sizeof(double);
    int64_t i = 0;
    for (; i + kEach <= count; i += kEach)
      write(totals + i, read<F64>(totals + i) + read<F64>(more + i));
    for (; i < count; ++i) totals[i] += more[i];
  }

  FA_INLINE static void add_widened(double* totals, Vector lanes) {
#ifdef FA_FLOAT64
    write(totals, read<Vector>(totals) + lanes);
#else
    write(totals, read<F64>(totals) + low_half(lanes));
    write(totals + kLanes / 2, read<F64>(totals + kLanes / 2) + high_half(lanes));
#endif
  }

  void finish(double* partial) const {
    const int64_t channels = call_.channels, width = call_.width;
    for (int j = 0; j < slots_; ++j) {
      // All the sums of a channel gather in its first cell of the first chunk.
      double* totals = partial + j * cells_;
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        for (int64_t cell = chunk ? 0 : channels; cell < cells_; cell += channels) {
          add_to(totals, totals + chunk * slots_ * cells_ + cell, channels);
        }
      }
      if (j >= table_slots_) {
        void* result = j == table_slots_ && call_.dx_sums ? call_.dx_sums : call_.dup_sums;
        for (int64_t c = 0; c < channels; ++c) static_cast<Scalar*>(result)[c] = totals[c];
        continue;
      }
      Scalar* dtable = static_cast<Scalar*>(call_.dtable) + j;
      if (call_.per_channel) {
        for (int64_t c = 0; c < channels; ++c) dtable[c * width] = totals[c];
      } else {
        double total = 0;
        for (int64_t c = 0; c < channels; ++c) total += totals[c];
        *dtable = total;
      }
    }
  }

  Job job_;
  const Call& call_;
  const int table_slots_, slots_;  // sums for each column: the table's, then dx's and dup's
  // A cell is the adjacent elements of one channel in one row.
  int64_t rows_, columns_, cells_, tile_cells_, tiles_, chunk_rows_, chunks_;
};

}  // namespace
}  // namespace fa
