#include "kernels/schedule/access_analysis.h"

#include <algorithm>
#include <set>

namespace shardwright::internal::codegen {
namespace {

// No stride of real memory comes near this, and products of such numbers are not trusted.
constexpr int64_t kLargestFactor = int64_t{1} << 48;

bool is_comparison(Code code) {
  return code == Code::kLess || code == Code::kLessEqual || code == Code::kEqual;
}

}  // namespace

AccessAnalysis::AccessAnalysis(const FlatBody& body) : body_(body), free_(free_indices(body)) {
  for (int k = 0; k < body.stores.size(); ++k) {
    accesses_.push_back({body.stores[k].at[0], body.terms[body.stores[k].value].type});
    domain_ |= stored(k);
  }
  for (int t = 0; t < body.terms.size(); ++t) {
    const Term& term = body.terms[t];
    if (term.code == Code::kLoad) accesses_.push_back({term.args[0], term.type});
    if (term.code != Code::kReduce) continue;
    reductions_.push_back(t);
    domain_ |= folded(t);
  }
  find_strides();
  find_order();
}

Bits AccessAnalysis::stored(int store) const {
  return free_[body_.stores[store].at[0]] | free_[body_.stores[store].value];
}

std::vector<int> AccessAnalysis::ordered(Bits indices) const {
  std::vector<int> result = order_;
  std::erase_if(result, [&](int index) { return !has(indices, index); });
  return result;
}

std::vector<std::vector<int>> AccessAnalysis::runs(Bits indices) const {
  std::vector<std::vector<int>> result;
  for (const int index : ordered(indices)) {
    if (result.empty() || !are_adjacent(result.back().back(), index)) result.emplace_back();
    result.back().push_back(index);
  }
  return result;
}

std::optional<int64_t> AccessAnalysis::narrowest_element(int index) const {
  std::optional<int64_t> bytes;
  for (const Access& access : accesses_) {
    if (strides_[access.offset][index] != 1) continue;
    bytes = std::min(size_of(access.dtype), bytes.value_or(kWidestAccess));
  }
  return bytes;
}

bool AccessAnalysis::starts_aligned(const std::vector<int>& run) const {
  Bits others = domain_;
  for (const int index : run) others &= ~bit(index);
  return std::ranges::all_of(accesses_, [&](const Access& access) {
    const Shape& strides = strides_[access.offset];
    return strides[run.back()] != 1 || std::ranges::all_of(members(others), [&](int index) {
             return strides[index] * size_of(access.dtype) % kWidestAccess == 0;
           });
  });
}

std::vector<int64_t> AccessAnalysis::breakpoints(int index) const {
  std::set<int64_t> points;
  for (const Term& term : body_.terms) {
    if (!is_comparison(term.code)) continue;
    const bool index_first = body_.terms[term.args[1]].code == Code::kConstant;
    const Term& limit = body_.terms[term.args[index_first ? 1 : 0]];
    const Term* side = &body_.terms[term.args[index_first ? 0 : 1]];
    if (limit.code != Code::kConstant || std::abs(limit.integer / kLargestFactor) > 0) continue;
    int64_t point = limit.integer;
    if (side->code == Code::kAdd && body_.terms[side->args[1]].code == Code::kConstant) {
      point -= body_.terms[side->args[1]].integer % kLargestFactor;
      side = &body_.terms[side->args[0]];
    }
    if (side->code != Code::kIndex || side->integer != index) continue;
    const bool changes_after = (term.code == Code::kLessEqual) == index_first;
    if (term.code == Code::kEqual || !changes_after) points.insert(point);
    if (term.code == Code::kEqual || changes_after) points.insert(point + 1);
  }
  return {points.upper_bound(0), points.lower_bound(std::max<int64_t>(body_.extents[index], 1))};
}

int64_t AccessAnalysis::store_stride(int index) const {
  int64_t stride = 0;
  for (const Store& store : body_.stores) stride = std::max(stride, strides_[store.at[0]][index]);
  return stride;
}

// In normal form, a sum is made of kAdd, and of kMul with its constant second.
void AccessAnalysis::find_strides() {
  for (const Term& term : body_.terms) {
    Shape strides(body_.extents.size());
    const bool is_integer = term.type == DType::kInt64;
    if (term.code == Code::kIndex) {
      strides[term.integer] = 1;
    } else if (is_integer && term.code == Code::kAdd) {
      for (size_t i = 0; i < strides.size(); ++i) {
        strides[i] = (strides_[term.args[0]][i] + strides_[term.args[1]][i]) % kLargestFactor;
      }
    } else if (is_integer && term.code == Code::kMul &&
               body_.terms[term.args[0]].code == Code::kIndex &&
               body_.terms[term.args[1]].code == Code::kConstant) {
      strides[body_.terms[term.args[0]].integer] =
          body_.terms[term.args[1]].integer % kLargestFactor;
    } else {
      whole_sums_.insert(whole_sums_.end(), term.args.begin(), term.args.end());
    }
    strides_.push_back(std::move(strides));
  }
  for (const Store& store : body_.stores) {
    whole_sums_.insert(whole_sums_.end(), {store.at[0], store.value});
  }
}

void AccessAnalysis::find_order() {
  order_ = members(domain_);
  for (const Access& access : accesses_) {
    const Shape& strides = strides_[access.offset];
    if (std::any_of(order_.begin(), order_.end(), [&](int i) { return strides[i] == 0; })) continue;
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int a, int b) { return std::abs(strides[a]) > std::abs(strides[b]); });
    return;
  }
}

bool AccessAnalysis::are_adjacent(int outer, int inner) const {
  const int64_t extent = body_.extents[inner];
  return std::all_of(whole_sums_.begin(), whole_sums_.end(), [&](int sum) {
    const Shape& strides = strides_[sum];
    return strides[outer] % extent == 0 && strides[outer] / extent == strides[inner];
  });
}

}  // namespace shardwright::internal::codegen
