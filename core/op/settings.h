// The attributes that users may set: an op's settings, as its declaration lists them.
#pragma once

#include <string_view>

#include "core/graph/marks.h"
#include "core/op/catalog.h"

namespace shardwright::internal {

// The setting that has this name or fills this attribute; null if the op has none.
const Parameter* find_setting(const Op& op, std::string_view name);

// `attrs` with the settings that `marks` add or delete. Names that the op does not read stay out,
// since the planner gives some names a meaning.
Attrs with_marked_settings(const Op& op, Attrs attrs, const Marks& marks);

}  // namespace shardwright::internal
