#include "tests/cuda/attention_masks.h"

#include <cctype>
#include <cmath>
#include <random>

namespace shardwright::internal {

AttentionArrays drawn_masks(const std::vector<std::string>& samples,
                            const std::vector<AttentionInput>& wanted, int scale) {
  using enum AttentionInput;
  const int64_t length = std::ssize(samples[0]) * scale;
  const Shape shape = {std::ssize(samples), length};
  Array starts(DType::kInt32, shape);
  Array documents(DType::kInt64, shape);
  Array mask(DType::kBool, shape);
  for (int64_t at = 0; at < mask.size(); ++at) {
    const int64_t token = at % length;
    const char letter = samples[at / length].at(token / scale);
    documents.set(at, 'c' - std::tolower(letter));
    mask.set(at, std::islower(letter) != 0 ? 1 : 0);
    const bool continues = token > 0 && documents.get(at) == documents.get(at - 1);
    starts.set(at, continues ? starts.get(at - 1) : static_cast<double>(token));
  }
  AttentionArrays arrays;
  for (const AttentionInput input : wanted)
    arrays[input] = input == kStarts ? starts : input == kKeyMask ? mask : documents;
  return arrays;
}

std::vector<std::string> samples_of_every_kind() {
  return {"aaaaaaaaaaaaaaaaaaaa", "aaaaaaaaaaaaaAAAAAAA", "AAAAAAAAAAAAAAAAAaaa",
          "AAAAAAAAAAAAAAAAAAAA", "aAAAAAAAAAAAAAAAAAAA", "aaaaabbbbbbbbbcccZZZ",
          "abbbbbbbbbbbbbbccCCC", "aaaaaAAaaaaaaaAaaaaa", "aaabbbbaaaaacccbbbaa",
          "abcdefgghijjjjjklmno", "ababababababababAbaB", "AAaaaaAABBbbbbccccCC"};
}

Array random_attention_mask(const Shape& shape) {
  Array mask(DType::kBool, shape);
  std::mt19937 random(2);
  for (int64_t at = 0; at < mask.size(); ++at)
    mask.set(at, at / shape[3] % 7 != 3 && random() % 4 != 0 ? 1 : 0);
  return mask;
}

Array random_attention_bias(DType dtype, const Shape& shape) {
  Array bias(dtype, shape);
  std::mt19937 random(3);
  std::uniform_real_distribution<double> real(-2, 2);
  for (int64_t at = 0; at < bias.size(); ++at) {
    const double value = real(random) - (at / shape[3] % 5 == 2 ? 20000 : 0);
    bias.set(at, random() % 9 == 0 ? -INFINITY : value);
  }
  return bias;
}

}  // namespace shardwright::internal
