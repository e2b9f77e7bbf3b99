#include "parallel/search/eliminate.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace shardwright::internal {
namespace {

class Eliminator {
 public:
  Eliminator(const std::vector<int>& sizes, std::vector<CostTable> tables)
      : sizes_(sizes), tables_of_(sizes.size()), entries_(sizes.size()) {
    for (CostTable& table : tables) add(std::move(table));
    // A variable with one value joins nothing.
    for (int v = 0; v < std::ssize(sizes); ++v) {
      if (sizes[v] == 1) fix(v, 0);
    }
    for (int v = 0; v < std::ssize(sizes); ++v) {
      if (sizes[v] > 1) rank(v);
    }
  }

  Minimum run(double most_entries) {
    Minimum result{std::vector<int>(sizes_.size())};
    while (!waiting_.empty()) {
      const auto [entries, v] = *waiting_.begin();
      waiting_.erase(waiting_.begin());
      const std::vector<int> others = neighbours(v);
      if (entries > most_entries) {
        result.exact = false;
        fix(v, result.choices[v] = likeliest(v));
      } else {
        eliminate(v, others);
      }
      for (int other : others) rank(other);
    }
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
      size_t at = 0;
      for (int other : step->others) at = at * sizes_[other] + result.choices[other];
      result.choices[step->variable] = step->best[at];
    }
    return result;
  }

 private:
  // A variable's best value, for each setting of those that were left.
  struct Elimination {
    int variable;
    std::vector<int> others;
    std::vector<int> best;
  };

  void add(CostTable table) {
    for (int v : table.variables) tables_of_[v].insert(static_cast<int>(tables_.size()));
    tables_.push_back(std::move(table));
  }

  std::vector<CostTable> take_tables(int v) {
    std::vector<CostTable> taken;
    for (int t : std::set<int>(tables_of_[v])) {
      for (int variable : tables_[t].variables) tables_of_[variable].erase(t);
      taken.push_back(std::move(tables_[t]));
    }
    return taken;
  }

  std::vector<int> neighbours(int v) const {
    std::vector<int> found;
    for (int t : tables_of_[v])
      found.insert(found.end(), tables_[t].variables.begin(), tables_[t].variables.end());
    std::erase(found, v);
    std::ranges::sort(found);
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

  void rank(int v) {
    waiting_.erase({entries_[v], v});
    entries_[v] = sizes_[v];
    for (int other : neighbours(v)) entries_[v] *= sizes_[other];
    waiting_.insert({entries_[v], v});
  }

  // The stride of a variable in a table, or 0 if the table lacks it.
  size_t stride_of(const CostTable& table, int v) const {
    size_t stride = 1;
    for (auto each = table.variables.rbegin(); each != table.variables.rend(); ++each) {
      if (*each == v) return stride;
      stride *= sizes_[*each];
    }
    return 0;
  }

  // The value that would be best if each of its tables could choose its other variables freely.
  int likeliest(int v) const {
    std::vector<double> total(sizes_[v]);
    for (int t : tables_of_[v]) {
      std::vector<double> least(sizes_[v], HUGE_VAL);
      const size_t stride = stride_of(tables_[t], v);
      for (size_t at = 0; at < tables_[t].costs.size(); ++at) {
        double& cost = least[at / stride % sizes_[v]];
        cost = std::min(cost, tables_[t].costs[at]);
      }
      std::ranges::transform(total, least, total.begin(), std::plus());
    }
    return static_cast<int>(std::ranges::min_element(total) - total.begin());
  }

  void fix(int v, int value) {
    for (const CostTable& table : take_tables(v)) {
      CostTable rest{table.variables};
      std::erase(rest.variables, v);
      const size_t stride = stride_of(table, v);
      for (size_t at = 0; at < table.costs.size(); ++at) {
        if (at / stride % sizes_[v] == value) rest.costs.push_back(table.costs[at]);
      }
      add(std::move(rest));
    }
  }

  void eliminate(int v, const std::vector<int>& others) {
    size_t count = 1;
    for (int other : others) count *= sizes_[other];
    std::vector<double> sums(count * sizes_[v]);
    for (const CostTable& table : take_tables(v)) {
      // Where each entry of `sums` lies in this table.
      std::vector<size_t> places = {0};
      const auto widen = [&](int variable) {
        const size_t stride = stride_of(table, variable);
        std::vector<size_t> wider;
        wider.reserve(places.size() * sizes_[variable]);
        for (size_t place : places) {
          for (int value = 0; value < sizes_[variable]; ++value)
            wider.push_back(place + value * stride);
        }
        places = std::move(wider);
      };
      std::ranges::for_each(others, widen);
      widen(v);
      for (size_t at = 0; at < sums.size(); ++at) sums[at] += table.costs[places[at]];
    }
    CostTable least{others};
    Elimination& step = steps_.emplace_back(Elimination{v, others, {}});
    for (auto row = sums.begin(); row != sums.end(); row += sizes_[v]) {
      const auto best = std::min_element(row, row + sizes_[v]);
      least.costs.push_back(*best);
      step.best.push_back(static_cast<int>(best - row));
    }
    add(std::move(least));
  }

  const std::vector<int>& sizes_;
  std::vector<CostTable> tables_;
  std::vector<std::set<int>> tables_of_;
  std::vector<double> entries_;  // The size of the table that eliminating each would make.
  std::set<std::pair<double, int>> waiting_;
  std::vector<Elimination> steps_;
};

}  // namespace

Minimum minimise(const std::vector<int>& sizes, std::vector<CostTable> tables,
                 double most_entries) {
  return Eliminator(sizes, std::move(tables)).run(most_entries);
}

}  // namespace shardwright::internal
