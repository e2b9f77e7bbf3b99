// What happens to an attention's scores between the product of q and k and the softmax.
#pragma once

#include "core/passes/attention/tracer.h"

namespace shardwright::internal::masks {

// Scores in the form `cap(scale * product) + levels + sum of biases`, or just `levels` where a mask
// has overwritten them. Each int is a formula.
struct Scores {
  DType type = DType::kFloat32;  // That of `levels` and the biases.
  double scale = 1;
  double softcap = 0;
  // A tree of cases. Each is moderate, or hides a key: it is huge and negative, or minus infinity.
  int levels = -1;
  std::vector<int> biases = {};
  // Whether the huge finite levels overwrite the scores, as masked_fill does, so that no gradient
  // passes. Otherwise they are added.
  bool overwrites = false;
};

// Builds Scores from the innermost operation outwards. A method that gives false has met what
// attention cannot express.
class ScoresBuilder {
 public:
  ScoresBuilder(Formulas& formulas, DType type);

  bool multiply(double factor);
  bool take_tanh();
  void add(int term);
  // The scores stay where `condition` holds, and become `fill` elsewhere.
  bool keep_where(int condition, int fill);
  std::optional<Scores> finish();

 private:
  int typed(int id) { return formulas_.cast(id, scores_.type); }
  int times(int id, double factor);
  bool has_finite_hiding(int tree) const;

  Formulas& formulas_;
  Scores scores_;  // Its levels are only those that are added.
  double huge_;
  double outer_ = 1;  // The factor outside the tanh, or of the product while there is none.
  double inner_ = 0;  // The factor inside the tanh.
  int kept_;
  int filled_ = -1;
  bool has_bias_over_fill_ = false;
};

// Reads `scores` as a function of its part `product`.
std::optional<Scores> read_scores(int scores, int product, Formulas& formulas);

// A float formula without the conversions between floats that are around it.
int without_casts(int id, const Formulas& formulas);

}  // namespace shardwright::internal::masks
