#include "kernels/schedule/templates.h"

#include <algorithm>
#include <set>

namespace shardwright::internal::codegen {
namespace {

// The sizes at which the choice of a template changes.
struct Limits {
  int64_t narrow;        // A side below this cannot fill a vector or a warp.
  int64_t few_rows;      // Fewer rows than this leave the device idle...
  int64_t long_row;      // ...which matters from this length.
  int64_t short_column;  // A column up to this is not worth a second phase...
  int64_t many_columns;  // ...nor are this many columns, which fill the device by themselves.
};

constexpr Limits kCpuLimits{8, 8, 1 << 16, 64, 1 << 16};
constexpr Limits kCudaLimits{16, 32, 1 << 15, 32, 1 << 17};

// What one row's caches may take: a GPU core's registers, and a small part of a thread's stack.
constexpr int64_t kMostCachedBytes = 256 << 10;

// For a body whose reductions all fold the same indices.
Pattern choose_direction(const AccessAnalysis& analysis, Bits folded, DeviceKind device,
                         bool may_split) {
  const Limits& limits = device == DeviceKind::kCpu ? kCpuLimits : kCudaLimits;
  const Bits unreduced = analysis.domain() & ~folded;
  const int64_t length = analysis.body().count(folded);
  const int64_t results = analysis.body().count(unreduced);
  const bool is_innermost = has(folded, analysis.ordered(analysis.domain()).back());
  const bool is_row =
      unreduced == 0 || (length >= limits.narrow && (is_innermost || results < limits.narrow));
  if (is_row) {
    const bool splits = may_split && results < limits.few_rows && length >= limits.long_row;
    return {splits ? Template::kSplitRow : Template::kRow, unreduced, folded};
  }
  if (length <= limits.short_column || results >= limits.many_columns) {
    return {Template::kColumn, folded, unreduced};
  }
  if (may_split) return {Template::kSplitColumn, folded, unreduced};
  // Block partials are few and cached, so a GPU does better with a warp for each column.
  return device == DeviceKind::kCpu ? Pattern{Template::kColumn, folded, unreduced}
                                    : Pattern{Template::kRow, unreduced, folded};
}

std::optional<Pattern> find_matrix(const AccessAnalysis& analysis, DeviceKind device,
                                   bool may_split) {
  const Bits domain = analysis.domain();
  std::set<Bits> folds;
  for (const int term : analysis.reductions()) folds.insert(analysis.folded(term));
  if (folds.empty()) return Pattern{Template::kPointwise, 0, domain};
  if (folds.size() == 1) return choose_direction(analysis, *folds.begin(), device, may_split);

  const Bits side = *folds.begin();
  const Bits columns = has(side, analysis.ordered(domain).back()) ? side : domain & ~side;
  const Bits rows = domain & ~columns;
  for (const int term : analysis.reductions()) {
    const Bits folded = analysis.folded(term);
    if (folded != rows && folded != columns && folded != domain) return std::nullopt;
    // A result for each column stays in registers.
    const bool spans = (analysis.free(term) & columns) != 0;
    if (spans && analysis.body().count(columns) > kResidentRow) return std::nullopt;
  }
  return Pattern{Template::kRowAndColumn, rows, columns};
}

// Threads get the stored indices that nothing folds. Those that some reduction does not vary with
// would repeat it, so they stay serial.
Pattern generic_pattern(const AccessAnalysis& analysis) {
  Bits spread = analysis.stored(0);
  for (const int term : analysis.reductions()) {
    if ((analysis.folded(term) & analysis.stored(0)) != 0) spread &= analysis.free(term);
  }
  return {Template::kGeneric, spread, analysis.domain() & ~spread};
}

}  // namespace

std::optional<Pattern> find_pattern(const AccessAnalysis& analysis, DeviceKind device,
                                    bool may_split) {
  std::set<Bits> stored;
  for (int k = 0; k < analysis.body().stores.size(); ++k) stored.insert(analysis.stored(k));
  const std::optional<Pattern> matrix = find_matrix(analysis, device, may_split);
  if (matrix && std::all_of(stored.begin(), stored.end(), [&](Bits indices) {
        if (indices == analysis.domain()) return true;
        if (matrix->kind == Template::kPointwise) return false;
        return indices == 0 || indices == matrix->rows || indices == matrix->columns;
      })) {
    return matrix;
  }
  if (stored.size() > 1) return std::nullopt;
  return generic_pattern(analysis);
}

std::string describe(const AccessAnalysis& analysis, const Pattern& pattern) {
  switch (pattern.kind) {
    case Template::kPointwise:
      return "pointwise";
    case Template::kRow:
      return analysis.body().count(pattern.columns) > kResidentRow ? "streaming row"
                                                                   : "resident row";
    case Template::kSplitRow:
      return "split row";
    case Template::kColumn:
      return "column";
    case Template::kSplitColumn:
      return "split column";
    case Template::kRowAndColumn:
      return "row and column";
    case Template::kGeneric:
      break;
  }
  return "generic";
}

void cache_between_passes(LoopSchedule& schedule, const AccessAnalysis& analysis,
                          const Pattern& pattern, int loop, bool cache_loads) {
  const std::vector<Term>& terms = analysis.body().terms;
  const auto folds_row = [&](int t) {
    return terms[t].code == Code::kReduce && analysis.folded(t) == pattern.columns;
  };
  // Pass n computes the reductions that wait for n others. The stores come last.
  std::vector<int> passes_before(terms.size());
  for (int t = 0; t < terms.size(); ++t) {
    for (const int arg : terms[t].args) {
      passes_before[t] = std::max(passes_before[t], passes_before[arg] + (folds_row(arg) ? 1 : 0));
    }
  }
  const int store_pass = static_cast<int>(terms.size());
  std::vector<int> first_use(terms.size(), store_pass);
  std::vector<int> last_use(terms.size(), 0);
  for (const Store& store : analysis.body().stores) last_use[store.value] = store_pass;
  int64_t room = kMostCachedBytes;
  for (int t = store_pass - 1; t >= 0; --t) {
    const Term& term = terms[t];
    const int64_t bytes = analysis.body().count(pattern.columns) * size_of(term.type);
    const bool is_cached = first_use[t] < last_use[t] && is_float(term.type) &&
                           (analysis.free(t) & pattern.columns) != 0 &&
                           term.code != Code::kReduce &&
                           (cache_loads || term.code != Code::kLoad) && bytes <= room;
    if (is_cached) {
      schedule.cache(t, loop);
      room -= bytes;
    }
    const int first = folds_row(t) ? passes_before[t] : first_use[t];
    const int last = folds_row(t) || is_cached ? first : last_use[t];
    for (const int arg : term.args) {
      first_use[arg] = std::min(first_use[arg], first);
      last_use[arg] = std::max(last_use[arg], last);
    }
  }
}

}  // namespace shardwright::internal::codegen
