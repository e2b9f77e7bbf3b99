// The loop nest: what both back ends emit and the interpreter runs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/expr/term_pool.h"
#include "kernels/schedule/schedule.h"

namespace shardwright::internal::codegen {

// Names a value: `term`, `offset` and `value` are numbers of the nest's terms. A term is in scope
// from the statement that defines it to the end of the enclosing loop or branch.
struct Statement {
  enum class Kind : uint8_t {
    kLet,    // Defines `term` from its arguments.
    kRead,   // Defines `term` as memory[offset].
    kWrite,  // memory[offset] = value.
    kFetch,  // Fills the private array `lanes` from memory[offset...], `width` elements at a time.
    kFlush,  // Writes `lanes` back to memory[offset...] in the same way.
    // Fills `lanes` with the random words, under `key` and `step`, of `value` elements from number
    // `offset` on, which is a multiple of `width`.
    kDraw,
    kLoop,     // Runs to the matching kEnd with `term` from 0 up to `value`.
    kIf,       // Runs to the matching kEnd if `value`.
    kEnd,      //
    kShuffle,  // Defines `term` as the `value` of thread number (own ^ width). Whole warps take
               // part.
    kBarrier,  // Waits for the block's threads.
  };

  Kind kind = Kind::kLet;
  int term = -1;
  int memory = -1;
  int offset = -1;
  int value = -1;
  int lanes = -1;
  int64_t width = 0;
  bool is_vector = false;  // Of a loop: its steps are independent.
  int key = -1;
  int step = -1;
};

// The numbers of the kIndex terms that a kLet defines. Loops and shuffles define the others.
constexpr int64_t kBlockVariable = 0;
constexpr int64_t kThreadVariable = 1;

// One launch: every thread of every block runs the statements. Constants need no definition.
struct Nest {
  std::string pattern;  // The template that scheduled it.
  int64_t blocks = 1;
  int64_t threads = 1;
  std::vector<Memory> memories;
  std::vector<Term> terms;
  std::vector<Interval> ranges;  // For each term.
  std::vector<Statement> statements;
};

// "in0", "out1", "work3", "shared4", "local5".
std::string memory_name(const Nest& nest, int memory);

// What one step of a loop's `variable` adds to an integer term, if that is a constant.
std::optional<int64_t> slope(const Nest& nest, int term, int variable);

std::string describe(const Nest& nest);

}  // namespace shardwright::internal::codegen
