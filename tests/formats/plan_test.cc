#include <cmath>

#include "core/io/files.h"
#include "core/io/types_proto.h"
#include "kernels/library_call.h"
#include "parallel/plan/plan_proto.h"
#include "tests/formats/refusal.h"

namespace shardwright::internal {
namespace {

using namespace std::string_literals;

Compute every_code() {
  using enum Code;
  Compute body = {.extents = {3, int64_t{1} << 40}, .stores = {{{1, 2}, 3}}};
  for (Code code :
       {kConstant, kIndex,    kPosition, kKey,     kArgument, kLoad,       kCast,
        kNeg,      kAbs,      kExp,      kLog,     kSqrt,     kTanh,       kErf,
        kSin,      kCos,      kNot,      kAdd,     kSub,      kMul,        kDiv,
        kMod,      kPow,      kMax,      kMin,     kLess,     kLessEqual,  kEqual,
        kAnd,      kOr,       kSelect,   kUniform, kNormal,   kReduce,     kTan,
        kAtan,     kLog1p,    kExpm1,    kFloor,   kCeil,     kRound,      kTrunc,
        kBitNot,   kFloorDiv, kFloorMod, kAtan2,   kXor,      kRandomWord, kStochasticRound}) {
    body.terms.push_back({code, DType::kFloat64, {4, 5}, INT64_MIN, 0.1, Combiner::kMin});
  }
  using enum DType;
  for (DType dtype : {kBool, kUInt8, kInt8, kUInt16, kInt16, kUInt32, kInt32, kUInt64, kInt64,
                      kFloat16, kBFloat16, kFloat32}) {
    body.terms.push_back({.type = dtype, .real = -0.0});
  }
  return body;
}

Program every_call() {
  Program program = {.signature = {6, 7},
                     .workspaces = {-1, 8},
                     .order = {{9, 10}},
                     .buffers = {{256, 512, 2, true}},
                     .port_buffers = {11},
                     .arena_bytes = int64_t{1} << 35,
                     .port_placements = {{17, 18, 19}}};
  program.calls = {{.name = "caf\xe9",
                    .attrs = {{"a", true},
                              {"b", int64_t{-2}},
                              {"c", 0.5},
                              {"d", "text"s},
                              {"e", Shape{1, 2}},
                              {"f", DType::kInt32},
                              {"g", Shape{}},
                              {"h", UINT64_MAX},
                              {"i", std::vector<double>{0.5, -2}}},
                    .inputs = {{12, DType::kBFloat16, 13, {14, 15}, {16, 1}}},
                    .outputs = {{17, DType::kBool, 18, {19}, {0}}},
                    .body = every_code(),
                    .arguments = {20},
                    .workspace_bytes = 21}};
  program.calls.push_back({.kind = CallKind::kTransfer});
  for (const LibraryCallEntry& entry : library_calls())
    program.calls.push_back({.kind = entry.kind});
  const Reducer* reducer =
      intern({{{.code = Code::kArgument}, {.code = Code::kArgument, .integer = 3}},
              {0, 1},
              {{.integer = 39}, {}}});
  const Term reduction = {Code::kReduce, DType::kInt64, {40, 41}, 1, 0, Combiner::kCustom, 1,
                          reducer};
  program.calls.push_back({.body = {.terms = {reduction}}});
  using Kind = Instruction::Kind;
  for (Phase phase : {Phase::kInit, Phase::kPrologue, Phase::kForward, Phase::kBackward,
                      Phase::kEpilogue, Phase::kUpdate}) {
    program.tasks.push_back({phase, {{Kind::kLaunch, 22}, {Kind::kStart, 23}, {Kind::kWait, 24}}});
  }
  return program;
}

// Every field and every enum value, with no meaning.
PlanData sample_plan() {
  const Factor factor = {25, {{26, 27}, {28, 0}}};
  const TensorLayout layout = {{{factor, {29, {}}}, {}}, {{30, 31}}, Combiner::kMax};
  PlanData plan = {.device = DeviceKind::kCuda,
                   .stage_ranks = 32,
                   .micro_batches = 33,
                   .arguments = {{-34, factor, 8}}};
  for (TransferKind kind :
       {TransferKind::kSlice, TransferKind::kAllReduce, TransferKind::kReduceScatter,
        TransferKind::kAllGather, TransferKind::kAllToAll, TransferKind::kSend}) {
    plan.transfers.push_back(
        {kind, "move", Phase::kBackward, DType::kInt64, layout, {}, 35, 36, {{37, 38}}});
  }
  plan.transfers[1].joins_next = true;
  Stage stage = {.uneven = {factor}, .programs = {every_call(), {}}};
  for (PortKind kind :
       {PortKind::kFeed, PortKind::kParameter, PortKind::kState, PortKind::kGradient,
        PortKind::kOutput, PortKind::kConstant, PortKind::kWeightCache}) {
    stage.ports.push_back({kind, "port", DType::kFloat64, layout});
  }
  plan.stages = {stage, {}};
  return plan;
}

auto parsing(const std::string& bytes) {
  return [=] { parse_plan(bytes); };
}

TEST(PlanFormat, KeepsEveryField) {
  const PlanData plan = parse_plan(serialize_plan(sample_plan()));
  EXPECT_TRUE(plan == sample_plan());
  EXPECT_TRUE(std::signbit(plan.stages[0].programs[0].calls[0].body.terms.back().real));
  EXPECT_TRUE(parse_plan(serialize_plan({})) == PlanData{});
}

TEST(PlanFormat, EveryTruncationAndFlippedByteIsRefused) {
  const std::string sound = serialize_plan(sample_plan());
  for (size_t at = 0; at < sound.size(); ++at) {
    std::string damaged = sound;
    damaged[at] ^= 4;
    ASSERT_THROW(parse_plan(damaged), PlanError) << at;
    ASSERT_THROW(parse_plan(sound.substr(0, at)), PlanError) << at;
  }
  EXPECT_THAT(parsing(sound.substr(0, 100)), refuses<PlanError>("truncated"));
}

TEST(PlanFormat, ForeignDataAndOtherVersionsAreRefused) {
  EXPECT_THAT(parsing("hello"), refuses<PlanError>("not a Shardwright plan"));
  EXPECT_THAT(parsing("\x0a\x10shardwright-plan\x10\x05"),
              refuses<PlanError>("version 5", "only 4"));
  EXPECT_THAT(parsing("\x0a\x10shardwright-plan\x10\x03"),
              refuses<PlanError>("version 3", "only 4", "the same release"));
}

TEST(PlanFormat, AnUnknownKindOfCallIsRefused) {
  PlanData plan = sample_plan();
  plan.stages[0].programs[0].calls[0].kind = CallKind("sort");
  EXPECT_THAT(parsing(serialize_plan(plan)), refuses<PlanError>("no library call \"sort\""));
}

TEST(PlanFormat, AnUnknownEnumValueIsRefused) {
  // Version 4, a plan whose device is number 9, and the tag of the hash.
  const std::string bytes = "\x0a\x10shardwright-plan\x10\x04\x1a\x02\x08\x09\x21";
  const uint64_t hash = stored_hash(bytes);
  EXPECT_THAT(parsing(bytes + std::string(as_text(std::as_bytes(std::span(&hash, 1))))),
              refuses<PlanError>("9 is not a known device"));
}

}  // namespace
}  // namespace shardwright::internal
