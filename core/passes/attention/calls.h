// Builds the attention calls that compute given scores, with what they give in blind rows.
//
// A row is blind if the mask hides all its keys, as it does for left padding under a causal mask.
// The attention op gives zeros there. A softmax gives NaN if the mask is minus infinity. If it is a
// huge finite number, such as finfo.min, adding it rounds the scores away, so the weights are even
// over the least hidden keys, while the gradient still flows into q and k as if nothing was lost.
// Losses do read such rows: the last padding token predicts the first real one.
//
// Scores that are multiplied by 2^-50 give even weights too, and multiplying the gradients of q and
// k by 2^50 then gives theirs. A second call does that, and skips every row that is not blind.
// Where the mask varies only with the key, whole samples are blind, and one call serves for both.
#pragma once

#include "core/graph/strategy.h"
#include "core/passes/attention/scores.h"
#include "core/passes/attention/visibility.h"

namespace shardwright::internal::masks {

struct CallRequest {
  AttentionTensors tensors;  // Only q, k, v and the inputs of dropout.
  double dropout_p = 0;
  Scores scores = {};
  bool blind_rows_are_nan = false;  // Where all scores are minus infinity. Otherwise they are zero.
  // Whether a bias of unknown size is left to the op, and is not searched for blind rows.
  bool trusts_biases = false;
  bool corrects_blind_rows = true;
  bool adds_in_float64 = false;  // Whatever the type of the scores.
  int stage = -1;
  Strategy strategy = {};  // For q, k and v, or empty.
};

struct Calls {
  Tensor y;       // [batch, seq, heads, size]
  int main = -1;  // The node of the call that does the work.
};

// It gives nothing for scores that it cannot compute exactly.
std::optional<Calls> add_calls(const CallRequest& request, Tracer& tracer);

}  // namespace shardwright::internal::masks
