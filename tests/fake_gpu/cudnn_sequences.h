// Executes a graph whose batch entries have lengths of their own, and perhaps ragged offsets.
#pragma once

#include <functional>

#include "tests/fake_gpu/cudnn_graph.h"

namespace fake_gpu::cudnn {

// Where `bytes` of a tensor lie, which begin `skipped` bytes after the address that it was given.
using Locate = std::function<std::byte*(const Tensor& tensor, int64_t skipped, size_t bytes)>;

bool has_sequence_lengths(const std::vector<Operation>& operations);

// Reads and writes only the rows within each sequence's length, except that the gaps between a
// ragged result's sequences get junk. It logs the lengths, as in "cudnn sequences 5x5 3x2".
void interpret_sequences(const std::vector<Operation>& operations, const Locate& locate);

}  // namespace fake_gpu::cudnn
