// The stored op cases, which cases/case.py describes, replayed through the catalog.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "tests/oracle/oracle.h"

namespace shardwright::internal {

struct OpCase {
  std::string name;
  std::string call;  // JSON.
  std::shared_ptr<const Arrays> stored;
};

std::vector<std::string> op_families();
// With ORACLE_CASE set, only the case of that name.
std::vector<OpCase> op_cases(const std::string& family);

// Cases side by side in one graph. The loss is a weighted sum of all their outputs.
class CaseGraph {
 public:
  // `wide` stands for the cases' float64.
  explicit CaseGraph(DType wide);

  // Checks the results' shapes and types, and returns the results.
  std::vector<Tensor> add(const OpCase& one);

  Plan planned(PlanOptions options) const;
  // Compares the values and gradients with PyTorch's.
  void check(const DeviceFactory& make_device, const PlanOptions& options = {}) const;

  const Graph& graph() const { return graph_; }

 private:
  struct Expected {
    std::string key;
    Array value;
    double tolerance = 0;
  };

  Tensor feed(const std::string& name, const Array& value);

  DType wide_;
  Graph graph_;
  std::vector<Tensor> outputs_;
  Arrays feeds_;
  // By the job's names.
  std::map<std::string, Expected> values_;
  std::map<std::string, Expected> gradients_;
};

}  // namespace shardwright::internal
