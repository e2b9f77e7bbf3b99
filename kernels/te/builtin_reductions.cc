// NumPy's reductions, written as a user would write them.
#include <fmt/format.h>

#include <mutex>
#include <sstream>

#include "kernels/te/reduction.h"

namespace shardwright {
namespace {

// From words such as "f->f". Those with a float result accumulate in `for_floats`.
std::vector<Signature> signatures(const std::string& words, const Routine& for_floats = {}) {
  std::vector<Signature> all;
  std::istringstream stream(words);
  for (std::string types; stream >> types;)
    all.emplace_back(types, std::string_view("eEfd").find(types.back()) != std::string_view::npos
                                ? for_floats
                                : Routine());
  return all;
}

std::string each_to(char output) {
  std::string words;
  for (const char input : std::string_view("?bBhHiIlLeEfd"))
    words += fmt::format("{}->{} ", input, output);
  return words;
}

// Only `dtype` chooses those after float64.
const char* const kTotals =
    "?->l B->L b->l H->L h->l I->L i->l L->L l->l e->e E->E f->f d->d ?->? b->b B->B h->h H->H "
    "i->i I->I";
const char* const kMeans = "?->d b->d B->d h->d H->d i->d I->d l->d L->d e->e E->E f->f d->d";

// (count, mean, sum of squared deviations), which Chan's formula combines with no cancellation.
ReductionFunc variance(const std::string& name, const char* root) {
  return {name,
          signatures(kMeans),
          {"isnan(in0) ? {0, 0, 0} : {1, in0, in0 - in0}",
           "merge(a, b, b[1] - a[1], b[0] / max(a[0] + b[0], 1))",
           fmt::format("out0 = a[0] > max(ddof, 0) ? {}(a[2] / (a[0] - ddof)) : NAN", root),
           "double, double, double"},
          "{0, 0, 0}",
          "auto merge(auto x, auto y, double gap, double share) {"
          "  return {x[0] + y[0], x[1] + gap * share, x[2] + y[2] + gap * share * x[0] * gap};"
          "}",
          {{"ddof", 0}}};
}

ReductionFunc make(const std::string& name) {
  const Routine in_double{.accumulator = "double"};
  if (name == "all") return {name, signatures(each_to('?')), {"in0", "a & b"}, "true"};
  if (name == "any") return {name, signatures(each_to('?')), {"in0", "a | b"}, "false"};
  if (name == "count_nonzero") return {name, signatures(each_to('l')), {"in0 != 0", "a + b"}, "0"};
  if (name == "sum") return {name, signatures(kTotals, in_double), {"in0", "a + b"}, "0"};
  if (name == "prod") return {name, signatures(kTotals, in_double), {"in0", "a * b"}, "1"};
  if (name == "mean")
    return {name,
            signatures(kMeans),
            {"in0", "a + b", "out0 = a / (_in_ind.size() / _out_ind.size())", "double"},
            "0"};
  if (name == "nanmean")
    return {name,
            signatures(kMeans),
            {"isnan(in0) ? {0, 0} : {in0, 1}", "{a[0] + b[0], a[1] + b[1]}", "out0 = a[0] / a[1]",
             "double, double"},
            "{0, 0}"};
  if (name == "nanvar") return variance(name, "");
  if (name == "nanstd") return variance(name, "sqrt");
  throw ValueError(fmt::format("there is no built-in reduction \"{}\"", name));
}

}  // namespace

const ReductionFunc& reduction_named(const std::string& name) {
  static std::mutex mutex;
  static auto* const kMade = new std::map<std::string, ReductionFunc>();
  const std::lock_guard lock(mutex);
  const auto found = kMade->find(name);
  return found != kMade->end() ? found->second : kMade->emplace(name, make(name)).first->second;
}

}  // namespace shardwright
