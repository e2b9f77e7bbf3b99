// The stored number of each value of the enums in a plan.
#pragma once

#include "core/expr/terms_proto.h"
#include "core/io/types_proto.h"
#include "parallel/plan/plan_data.h"
#include "proto/plan.pb.h"

namespace shardwright::internal {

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
                        {PortKind::kWeightCache, proto::Port::WEIGHT_CACHE},
                    });

inline constexpr auto kStoredDevices = enum_table<DeviceKind, proto::Plan::Device>(
    "device", {
                  {DeviceKind::kCpu, proto::Plan::CPU},
                  {DeviceKind::kCuda, proto::Plan::CUDA},
              });

}  // namespace shardwright::internal
