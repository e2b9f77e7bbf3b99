// Terms to and from their messages.
#pragma once

#include <vector>

#include "core/expr/compute.h"
#include "core/io/types_proto.h"
#include "proto/terms.pb.h"

namespace shardwright::internal {

inline constexpr auto kStoredCombiners = enum_table<Combiner, proto::Combiner>(
    "combiner", {
                    {Combiner::kSum, proto::COMBINER_SUM},
                    {Combiner::kMax, proto::COMBINER_MAX},
                    {Combiner::kMin, proto::COMBINER_MIN},
                    {Combiner::kCustom, proto::COMBINER_CUSTOM},
                });

void store_terms(const std::vector<Term>& terms, Messages<proto::Term>* to);
// The terms' arguments are not checked.
std::vector<Term> load_terms(const Messages<proto::Term>& from);

void store_reducer(const Reducer& reducer, proto::Reducer* to);
const Reducer* load_reducer(const proto::Reducer& from);

}  // namespace shardwright::internal
