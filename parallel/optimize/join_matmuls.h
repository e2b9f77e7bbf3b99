// Joins the matmuls that share an operand, as a hand-written model has one fused QKV projection and
// one for gate and up. It is horizontal GEMM fusion, on a rank's own shards.
//
//     q = x @ wq;  k = x @ wk                [q k] = x @ [wq wk]
//     dx = dq @ wq';  dx += dk @ wk'         dx = [dq dk] @ [wq wk]'
//     dwq = x' @ dq;  dwk = x' @ dk          [dwq dwk] = x' @ [dq dk]
//
// Nothing is concatenated in a step. The operands' buffers are moved next to each other once, in
// the plan (parallel/memory/joined_buffers.h), and every other call reads and writes its own part.
// So each weight keeps its name, its optimizer state and its place in a checkpoint.
//
// A collective takes only dense tensors, so those that one reads or writes cannot lie side by side.
// Matmuls of equal sizes then become one batched matmul, and others stay as they are. So do those
// whose rows would not be aligned, or whose buffers would have to live longer.
#pragma once

#include "core/device/target.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// For a program whose buffers have not been placed. An evaluation plan reads the parameters where
// its training plan has put them, so it `borrows_parameters` and does not move them.
void join_matmuls(const PlanData& plan, const Stage& stage, const Target& target,
                  bool borrows_parameters, Program& program);

}  // namespace shardwright::internal
