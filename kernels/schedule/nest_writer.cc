#include "kernels/schedule/nest_writer.h"

#include <algorithm>
#include <numeric>

#include "kernels/schedule/lane_run.h"

namespace shardwright::internal::codegen {

using Kind = Statement::Kind;

NestWriter::NestWriter(std::vector<Memory> memories, bool wide_accesses)
    : memories_(std::move(memories)), wide_accesses_(wide_accesses), scopes_(1) {}

int NestWriter::add_memory(Space space, DType dtype, int64_t size) {
  memories_.push_back({space, dtype, size});
  return static_cast<int>(memories_.size()) - 1;
}

void NestWriter::define(int term) {
  std::set<int> missing;
  for (std::vector<int> pending{term}; !pending.empty();) {
    const int next = pending.back();
    pending.pop_back();
    if (is_defined(next) || !missing.insert(next).second) continue;
    pending.insert(pending.end(), pool_[next].args.begin(), pool_[next].args.end());
  }
  for (const int next : missing) {
    if (!is_defined(next)) define_one(next);
  }
}

int NestWriter::load(int memory, int offset) {
  return pool_.add({Code::kLoad, memories_[memory].dtype, {offset}, memory});
}

int NestWriter::read(int memory, int offset) {
  define(offset);
  const int term = pool_.variable(next_variable_++, {}, memories_[memory].dtype);
  scopes_.back().statements.push_back({Kind::kRead, term, memory, offset});
  scopes_.back().defined.insert(term);
  return term;
}

void NestWriter::write(int memory, int offset, int value) {
  define(value);
  define(offset);
  if (const std::optional<Statement> flush = widen(Kind::kFlush, memory, offset)) {
    scopes_.back().afterwards.push_back(*flush);
    memory = flush->lanes;
    offset = scopes_.back().lane;
  }
  scopes_.back().statements.push_back(
      {.kind = Kind::kWrite, .memory = memory, .offset = offset, .value = value});
}

int NestWriter::shuffle(int value, int64_t distance) {
  define(value);
  const int term = pool_.variable(next_variable_++, {}, pool_[value].type);
  scopes_.back().statements.push_back(
      {.kind = Kind::kShuffle, .term = term, .value = value, .width = distance});
  scopes_.back().defined.insert(term);
  return term;
}

void NestWriter::barrier() { scopes_.back().statements.push_back({Kind::kBarrier}); }

int NestWriter::begin_loop(int steps, bool is_vector) {
  if (pool_.constant(steps) == 1) return pool_.integer(0);
  define(steps);
  // A range of one value would make the variable a constant.
  const int64_t last = std::max<int64_t>(pool_.ranges()[steps].high - 1, 1);
  const int variable = pool_.variable(next_variable_++, {0, last});
  const bool is_wide = is_vector && wide_accesses_ && pool_.constant(steps).value_or(0) > 1;
  scopes_.push_back(
      {.statements =
           {{.kind = Kind::kLoop, .term = variable, .value = steps, .is_vector = is_vector}},
       .defined = {variable},
       .lane = is_wide ? variable : -1});
  return variable;
}

void NestWriter::begin_if(int condition) {
  if (pool_.constant(condition) == 1) return;
  define(condition);
  scopes_.push_back({.statements = {{.kind = Kind::kIf, .value = condition}}});
}

void NestWriter::end_to(size_t depth) {
  while (scopes_.size() > depth) {
    const Scope closed = std::move(scopes_.back());
    scopes_.pop_back();
    std::vector<Statement>& outer = scopes_.back().statements;
    outer.insert(outer.end(), closed.statements.begin(), closed.statements.end());
    outer.push_back({Kind::kEnd});
    outer.insert(outer.end(), closed.afterwards.begin(), closed.afterwards.end());
  }
}

Nest NestWriter::finish() {
  end_to(1);
  Nest nest{.memories = memories_};
  const std::vector<Statement>& written = scopes_.front().statements;

  // A definition that nothing later uses is dropped. Hoisting and wide accesses leave some.
  std::vector<bool> used(pool_.terms().size());
  for (auto s = written.rbegin(); s != written.rend(); ++s) {
    if ((s->kind == Kind::kLet || s->kind == Kind::kRead) && !used[s->term]) continue;
    if (s->term >= 0) used[s->term] = false;
    if (s->kind == Kind::kLet) {
      for (const int arg : pool_[s->term].args) used[arg] = true;
    }
    for (const int term : {s->offset, s->value, s->key, s->step}) {
      if (term >= 0) used[term] = true;
    }
    nest.statements.push_back(*s);
  }
  std::reverse(nest.statements.begin(), nest.statements.end());

  std::vector<int> numbers(used.size(), -1);
  const auto renumber = [&](int& term) {
    if (term < 0) return;
    if (numbers[term] < 0) {
      numbers[term] = static_cast<int>(nest.terms.size());
      nest.terms.push_back(pool_[term]);
      nest.terms.back().args.clear();
      nest.ranges.push_back(pool_.ranges()[term]);
    }
    term = numbers[term];
  };
  for (Statement& s : nest.statements) {
    TermList args = s.kind == Kind::kLet ? pool_[s.term].args : TermList();
    for (int& arg : args) renumber(arg);
    for (int* term : {&s.offset, &s.value, &s.key, &s.step, &s.term}) renumber(*term);
    if (s.kind == Kind::kLet) nest.terms[s.term].args = args;
  }
  return nest;
}

bool NestWriter::is_defined(int term) const {
  return pool_[term].code == Code::kConstant ||
         std::any_of(scopes_.begin(), scopes_.end(),
                     [&](const Scope& scope) { return scope.defined.contains(term); });
}

void NestWriter::define_one(int term) {
  const Term made = pool_[term];
  // What all lanes share goes before their loop, where a wide access can use it.
  const bool is_shared =
      scopes_.back().lane >= 0 && std::none_of(made.args.begin(), made.args.end(), [&](int arg) {
        return scopes_.back().defined.contains(arg);
      });
  Statement statement{Kind::kLet, term};
  if (made.code == Code::kLoad) {
    statement = {Kind::kRead, term, static_cast<int>(made.integer), made.args[0]};
    if (const std::optional<Statement> fetch =
            widen(Kind::kFetch, statement.memory, made.args[0])) {
      scopes_[scopes_.size() - 2].statements.push_back(*fetch);
      statement = {Kind::kRead, term, fetch->lanes, scopes_.back().lane};
    }
  }
  if (made.code == Code::kRandomWord) statement = draw_ahead(term).value_or(statement);
  Scope& scope = scopes_[scopes_.size() - (is_shared ? 2 : 1)];
  scope.statements.push_back(statement);
  scope.defined.insert(term);
}

// If a vector loop's lanes take the random words of neighbouring elements, they are all drawn
// before the loop, four from each call of Philox. Gives the statement that reads this lane's.
std::optional<Statement> NestWriter::draw_ahead(int word) {
  if (scopes_.size() == 1 || !scopes_.back().statements.front().is_vector) return std::nullopt;
  const Statement loop = scopes_.back().statements.front();
  if (wide_accesses_ && scopes_.back().lane < 0) return std::nullopt;
  // The words of lanes depend on no other variable of the loop, so the rest can precede it.
  std::set<int> varying;
  for (const int term : scopes_.back().defined) {
    const bool is_inner = pool_[term].code == Code::kIndex && pool_[term].integer > kThreadVariable;
    if (is_inner ||
        std::ranges::any_of(pool_[term].args, [&](int arg) { return varying.contains(arg); }))
      varying.insert(term);
  }
  const TermList args = pool_[word].args;
  const std::optional<LaneRun> run = find_lane_run(pool_, args[2], loop.term, varying);
  if (!run || varying.contains(args[0]) || varying.contains(args[1])) return std::nullopt;

  Scope inner = std::move(scopes_.back());
  scopes_.pop_back();
  for (const int term : {args[0], args[1], run->first}) define(term);
  const int lanes = add_memory(Space::kPrivate, DType::kUInt32, pool_.ranges()[loop.value].high);
  scopes_.back().statements.push_back({.kind = Kind::kDraw,
                                       .offset = run->first,
                                       .value = loop.value,
                                       .lanes = lanes,
                                       .width = std::gcd<int64_t>(run->alignment, 4),
                                       .key = args[0],
                                       .step = args[1]});
  std::erase_if(inner.statements, [&](const Statement& s) {
    return (s.kind == Kind::kLet || s.kind == Kind::kRead) && is_defined(s.term);
  });
  std::erase_if(inner.defined, [&](int term) { return is_defined(term); });
  scopes_.push_back(std::move(inner));
  return Statement{Kind::kRead, word, lanes, loop.term};
}

// The fetch or flush that covers memory[offset] for all lanes, if they are adjacent and aligned.
std::optional<Statement> NestWriter::widen(Kind kind, int memory, int offset) {
  const int lane = scopes_.back().lane;
  const Memory accessed = memories_[memory];
  if (lane < 0 || accessed.space >= Space::kShared) return std::nullopt;
  Linear first = pool_.linear(offset);
  if (!first.factors.contains(lane) || first.factors[lane] != 1) return std::nullopt;
  first.factors.erase(lane);

  const int64_t lanes = pool_.ranges()[lane].high + 1;
  int64_t width =
      std::gcd(std::gcd(lanes, first.constant), accessed.alignment / size_of(accessed.dtype));
  for (const auto& [atom, factor] : first.factors) {
    if (scopes_.back().defined.contains(atom)) return std::nullopt;
    width = std::gcd(width, factor);
  }
  if (width < 2) return std::nullopt;
  const int start = pool_.from_linear(first);
  define(start);
  return Statement{.kind = kind,
                   .memory = memory,
                   .offset = start,
                   .lanes = add_memory(Space::kPrivate, accessed.dtype, lanes),
                   .width = width};
}

}  // namespace shardwright::internal::codegen
