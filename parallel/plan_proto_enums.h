// The stored number of each value of the enums in a plan.
#pragma once

#include "core/types_proto.h"
#include "parallel/plan_data.h"
#include "proto/plan.pb.h"

namespace shardwright::internal {

inline constexpr auto kStoredCodes = enum_table<Code, proto::Term::Code>(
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
                 });

inline constexpr auto kStoredCombiners =
    enum_table<Combiner, proto::Combiner>("combiner", {
                                                          {Combiner::kSum, proto::COMBINER_SUM},
                                                          {Combiner::kMax, proto::COMBINER_MAX},
                                                          {Combiner::kMin, proto::COMBINER_MIN},
                                                      });

inline constexpr auto kStoredCalls = enum_table<CallKind, proto::Call::Kind>(
    "kind of call", {
                        {CallKind::kGenerated, proto::Call::GENERATED},
                        {CallKind::kCopy, proto::Call::COPY},
                        {CallKind::kMatMul, proto::Call::MATMUL},
                        {CallKind::kAttention, proto::Call::ATTENTION},
                        {CallKind::kAttentionGrad, proto::Call::ATTENTION_GRAD},
                        {CallKind::kScatterAdd, proto::Call::SCATTER_ADD},
                        {CallKind::kTransfer, proto::Call::TRANSFER},
                    });

inline constexpr auto kStoredPhases =
    enum_table<Phase, proto::Phase>("phase", {
                                                 {Phase::kInit, proto::PHASE_INIT},
                                                 {Phase::kPrologue, proto::PHASE_PROLOGUE},
                                                 {Phase::kForward, proto::PHASE_FORWARD},
                                                 {Phase::kBackward, proto::PHASE_BACKWARD},
                                                 {Phase::kEpilogue, proto::PHASE_EPILOGUE},
                                                 {Phase::kUpdate, proto::PHASE_UPDATE},
                                             });

inline constexpr auto kStoredTransfers = enum_table<TransferKind, proto::Transfer::Kind>(
    "kind of transfer", {
                            {TransferKind::kSlice, proto::Transfer::SLICE},
                            {TransferKind::kAllReduce, proto::Transfer::ALL_REDUCE},
                            {TransferKind::kReduceScatter, proto::Transfer::REDUCE_SCATTER},
                            {TransferKind::kAllGather, proto::Transfer::ALL_GATHER},
                            {TransferKind::kAllToAll, proto::Transfer::ALL_TO_ALL},
                            {TransferKind::kSend, proto::Transfer::SEND},
                        });

inline constexpr auto kStoredInstructions = enum_table<Instruction::Kind, proto::Instruction::Kind>(
    "kind of instruction", {
                               {Instruction::Kind::kLaunch, proto::Instruction::LAUNCH},
                               {Instruction::Kind::kStart, proto::Instruction::START},
                               {Instruction::Kind::kWait, proto::Instruction::WAIT},
                           });

inline constexpr auto kStoredPorts = enum_table<PortKind, proto::Port::Kind>(
    "kind of port", {
                        {PortKind::kFeed, proto::Port::FEED},
                        {PortKind::kParameter, proto::Port::PARAMETER},
                        {PortKind::kState, proto::Port::STATE},
                        {PortKind::kGradient, proto::Port::GRADIENT},
                        {PortKind::kOutput, proto::Port::OUTPUT},
                        {PortKind::kConstant, proto::Port::CONSTANT},
                    });

inline constexpr auto kStoredDevices = enum_table<DeviceKind, proto::Plan::Device>(
    "device", {
                  {DeviceKind::kCpu, proto::Plan::CPU},
                  {DeviceKind::kCuda, proto::Plan::CUDA},
              });

}  // namespace shardwright::internal
