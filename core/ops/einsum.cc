// Einsum, as reductions and matmuls of two tensors, from left to right.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr std::string_view kEllipsis = "...";
// Letters for the dimensions that an ellipsis stands for. The last is the innermost.
constexpr std::string_view kHiddenLetters = "0123456789#$";

struct Labelled {
  Tensor tensor;
  std::string letters;
};

bool has(const std::string& letters, char letter) {
  return letters.find(letter) != std::string::npos;
}

// A term of the equation, with letters for the `hidden` dimensions in place of its ellipsis.
std::string spelled_out(std::string term, size_t hidden) {
  const size_t dots = term.find(kEllipsis);
  if (dots != std::string::npos) term.erase(dots, kEllipsis.size());
  for (const unsigned char letter : term) {
    if (letter < 128 && std::isalpha(letter) != 0) continue;
    throw ValueError(R"(each term must be letters and at most one "...", as in "...ij,jk->...ik")");
  }
  if (dots != std::string::npos)
    term.insert(dots, kHiddenLetters.substr(kHiddenLetters.size() - hidden));
  return term;
}

class EinsumLowering {
 public:
  EinsumLowering(std::string equation, const Tensors& inputs) {
    std::erase(equation, ' ');
    const size_t arrow = equation.find("->");
    std::string terms = equation.substr(0, arrow) + ",";
    if (std::count(terms.begin(), terms.end(), ',') != std::ssize(inputs)) {
      throw ValueError(
          fmt::format("the equation \"{}\" must have a term for each of the {} tensors", equation,
                      inputs.size()));
    }
    for (const Tensor& input : inputs) {
      add(terms.substr(0, terms.find(',')), input);
      terms.erase(0, terms.find(',') + 1);
    }
    result_ = arrow == std::string::npos ? implicit_result()
                                         : spelled_out(equation.substr(arrow + 2), hidden_);
    for (char letter : result_) {
      if (sizes_.contains(letter) && std::count(result_.begin(), result_.end(), letter) == 1)
        continue;
      throw ValueError(
          fmt::format("the result's '{}' must be in a term, and in the result once", letter));
    }
  }

  Tensor run() {
    for (Labelled& operand : operands_) operand = plain(operand);
    Labelled total = summed(operands_[0], letters_from(1));
    for (size_t i = 1; i < operands_.size(); ++i) {
      const std::string later = letters_from(i + 1);
      const Labelled next = summed(operands_[i], later + total.letters);
      std::string remaining;
      for (char letter : result_ + total.letters + next.letters) {
        const bool is_here = has(total.letters + next.letters, letter);
        if (is_here && has(later, letter) && !has(remaining, letter)) remaining += letter;
      }
      const std::string equation = total.letters + "," + next.letters + "->" + remaining;
      total = {apply("Contract", {total.tensor, next.tensor}, {{"equation", equation}}), remaining};
    }
    if (operands_.size() > 1) return total.tensor;
    Axes order;
    for (char letter : result_) order.push_back(static_cast<int64_t>(total.letters.find(letter)));
    return total.tensor.transpose(order);
  }

 private:
  void add(const std::string& term, const Tensor& x) {
    const Shape shape = x.shape();
    const size_t named = spelled_out(term, 0).size();
    const size_t hidden = term.size() > named && shape.size() > named ? shape.size() - named : 0;
    const std::string letters = spelled_out(term, hidden);
    if (letters.size() != shape.size()) {
      throw ValueError(fmt::format("the term \"{}\" must name each dimension of the shape {}", term,
                                   to_string(shape)));
    }
    for (size_t d = 0; d < shape.size(); ++d) {
      int64_t& size = sizes_.try_emplace(letters[d], 1).first->second;
      if (size == 1) size = shape[d];
      if (shape[d] == shape[letters.find(letters[d])] && (shape[d] == size || shape[d] == 1))
        continue;
      throw ValueError(
          fmt::format("dimension {} of \"{}\" has size {}, but its letter has size {} "
                      "elsewhere. They must be equal, or one of them 1.",
                      d, term, shape[d], size));
    }
    hidden_ = std::max(hidden_, hidden);
    operands_.push_back({x, letters});
  }

  // The hidden dimensions, and then the letters that come once, in order.
  std::string implicit_result() const {
    std::string result(kHiddenLetters.substr(kHiddenLetters.size() - hidden_));
    const std::string all = letters_from(0);
    for (const auto& [letter, size] : sizes_) {
      if (!has(result, letter) && std::count(all.begin(), all.end(), letter) == 1) result += letter;
    }
    return result;
  }

  // The letters of the result, and of the operands from `first` on.
  std::string letters_from(size_t first) const {
    std::string letters = result_;
    for (size_t i = first; i < operands_.size(); ++i) letters += operands_[i].letters;
    return letters;
  }

  static void sum_dimension(Labelled& x, size_t dim) {
    x.tensor = converted(x.tensor.sum({static_cast<int64_t>(dim)}), x.tensor.dtype());
    x.letters.erase(dim, 1);
  }

  // The operand with no letter twice, and no dimension that broadcasts.
  Labelled plain(Labelled x) const {
    for (size_t d = x.letters.size(); d-- > 0;) {
      const int64_t size = x.tensor.shape()[d];
      const size_t first = x.letters.find(x.letters[d]);
      if (first < d) {
        const auto places = [&](size_t dim) {
          Shape column(x.letters.size() - dim, 1);
          column[0] = size;
          return iota(x.tensor, size).reshape(column);
        };
        x.tensor = ops::where(ops::equal(places(first), places(d)), x.tensor, false);
      }
      if (first < d || size != sizes_.at(x.letters[d])) sum_dimension(x, d);
    }
    return x;
  }

  static Labelled summed(Labelled x, const std::string& needed) {
    for (size_t d = x.letters.size(); d-- > 0;) {
      if (!has(needed, x.letters[d])) sum_dimension(x, d);
    }
    return x;
  }

  std::vector<Labelled> operands_;
  std::map<char, int64_t> sizes_;
  size_t hidden_ = 0;
  std::string result_;
};

}  // namespace

void declare_einsum(OpList& op) {
  op("Einsum")
      .inputs({"operands..."})
      .doc("NumPy's einsum. Operands are multiplied from left to right, two at a time.")
      .settings("str equation")
      .function("einsum", "str equation, Tensor... operands")
      .traits(kMatrix | kTakesWeights)
      .composite([](const Tensors& x, const Attrs& attrs) {
        return EinsumLowering(attr<std::string>(attrs, "equation"), x).run();
      });
}

}  // namespace shardwright::internal
