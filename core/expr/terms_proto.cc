#include "core/expr/terms_proto.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

constexpr auto kStoredCodes = enum_table<Code, proto::Term::Code>(
    "term code", {
                     {Code::kConstant, proto::Term::CONSTANT},
                     {Code::kIndex, proto::Term::INDEX},
                     {Code::kPosition, proto::Term::POSITION},
                     {Code::kKey, proto::Term::KEY},
                     {Code::kArgument, proto::Term::ARGUMENT},
                     {Code::kLoad, proto::Term::LOAD},
                     {Code::kCast, proto::Term::CAST},
                     {Code::kNeg, proto::Term::NEG},
                     {Code::kAbs, proto::Term::ABS},
                     {Code::kExp, proto::Term::EXP},
                     {Code::kLog, proto::Term::LOG},
                     {Code::kSqrt, proto::Term::SQRT},
                     {Code::kTanh, proto::Term::TANH},
                     {Code::kErf, proto::Term::ERF},
                     {Code::kSin, proto::Term::SIN},
                     {Code::kCos, proto::Term::COS},
                     {Code::kNot, proto::Term::NOT},
                     {Code::kAdd, proto::Term::ADD},
                     {Code::kSub, proto::Term::SUB},
                     {Code::kMul, proto::Term::MUL},
                     {Code::kDiv, proto::Term::DIV},
                     {Code::kMod, proto::Term::MOD},
                     {Code::kPow, proto::Term::POW},
                     {Code::kMax, proto::Term::MAX},
                     {Code::kMin, proto::Term::MIN},
                     {Code::kLess, proto::Term::LESS},
                     {Code::kLessEqual, proto::Term::LESS_EQUAL},
                     {Code::kEqual, proto::Term::EQUAL},
                     {Code::kAnd, proto::Term::AND},
                     {Code::kOr, proto::Term::OR},
                     {Code::kSelect, proto::Term::SELECT},
                     {Code::kUniform, proto::Term::UNIFORM},
                     {Code::kNormal, proto::Term::NORMAL},
                     {Code::kReduce, proto::Term::REDUCE},
                     {Code::kTan, proto::Term::TAN},
                     {Code::kAtan, proto::Term::ATAN},
                     {Code::kLog1p, proto::Term::LOG1P},
                     {Code::kExpm1, proto::Term::EXPM1},
                     {Code::kFloor, proto::Term::FLOOR},
                     {Code::kCeil, proto::Term::CEIL},
                     {Code::kRound, proto::Term::ROUND},
                     {Code::kTrunc, proto::Term::TRUNC},
                     {Code::kBitNot, proto::Term::BIT_NOT},
                     {Code::kFloorDiv, proto::Term::FLOOR_DIV},
                     {Code::kFloorMod, proto::Term::FLOOR_MOD},
                     {Code::kAtan2, proto::Term::ATAN2},
                     {Code::kXor, proto::Term::XOR},
                     {Code::kRandomWord, proto::Term::RANDOM_WORD},
                     {Code::kStochasticRound, proto::Term::STOCHASTIC_ROUND},
                 });

}  // namespace

void store_terms(const std::vector<Term>& terms, Messages<proto::Term>* to) {
  for (const auto& [code, type, args, integer, real, combiner, component, reducer] : terms) {
    proto::Term& stored = *to->Add();
    stored.set_code(kStoredCodes.store(code));
    stored.set_type(kStoredDTypes.store(type));
    store_numbers(args, stored.mutable_args());
    stored.set_integer(integer);
    stored.set_real(real);
    stored.set_combiner(kStoredCombiners.store(combiner));
    stored.set_component(component);
    if (reducer != nullptr) store_reducer(*reducer, stored.mutable_reducer());
  }
}

std::vector<Term> load_terms(const Messages<proto::Term>& from) {
  std::vector<Term> terms;
  terms.reserve(from.size());
  for (const proto::Term& term : from) {
    terms.push_back({kStoredCodes.load(term.code()), kStoredDTypes.load(term.type()),
                     TermList(term.args().begin(), term.args().end()), term.integer(), term.real(),
                     kStoredCombiners.load(term.combiner()),
                     static_cast<uint8_t>(std::min<uint32_t>(term.component(), kMaxComponents)),
                     term.has_reducer() ? load_reducer(term.reducer()) : nullptr});
  }
  return terms;
}

void store_reducer(const Reducer& reducer, proto::Reducer* to) {
  store_terms(reducer.terms, to->mutable_terms());
  store_numbers(reducer.results, to->mutable_results());
  store_terms(reducer.identities, to->mutable_identities());
}

const Reducer* load_reducer(const proto::Reducer& from) {
  return intern({load_terms(from.terms()), TermList(from.results().begin(), from.results().end()),
                 load_terms(from.identities())});
}

}  // namespace shardwright::internal
