// Builds a nest, statement by statement.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "kernels/schedule/nest.h"

namespace shardwright::internal::codegen {

// Terms are made in `pool`, and defined when a statement first needs them. A kLoad term is read at
// that moment, so its memory must not change while the term is in scope; `read` has no such limit.
class NestWriter {
 public:
  // With `wide_accesses`, the aligned runs in vector loops become fetches and flushes.
  NestWriter(std::vector<Memory> memories, bool wide_accesses);

  TermPool& pool() { return pool_; }
  bool has_wide_accesses() const { return wide_accesses_; }
  int add_memory(Space space, DType dtype, int64_t size);

  void define(int term);
  // The term for memory[offset], not yet read.
  int load(int memory, int offset);
  int read(int memory, int offset);
  void write(int memory, int offset, int value);
  int shuffle(int value, int64_t distance);
  void barrier();

  // Opens a loop of `steps` steps, and returns its variable. One step needs no loop.
  int begin_loop(int steps, bool is_vector = false);
  void begin_if(int condition);
  // Closes the scopes that were opened since `depth()` had this value.
  void end_to(size_t depth);
  size_t depth() const { return scopes_.size(); }

  // The nest, with its terms numbered in order of use.
  Nest finish();

 private:
  struct Scope {
    std::vector<Statement> statements;
    std::vector<Statement> afterwards;  // Follow the scope's end.
    std::set<int> defined;
    int lane = -1;  // The variable of a loop with wide accesses.
  };

  bool is_defined(int term) const;
  void define_one(int term);
  std::optional<Statement> widen(Statement::Kind kind, int memory, int offset);
  std::optional<Statement> draw_ahead(int word);

  TermPool pool_;
  std::vector<Memory> memories_;
  bool wide_accesses_;
  std::vector<Scope> scopes_;
  int64_t next_variable_ = kThreadVariable + 1;
};

}  // namespace shardwright::internal::codegen
