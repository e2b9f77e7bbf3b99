// What LAPACK's `info` means, on either back end.
#pragma once

#include <fmt/format.h>

#include "core/base/error.h"
#include "core/device/call.h"

namespace shardwright::internal {

inline void check_lapack(const Call& call, int64_t matrix, int info) {
  if (info == 0) return;
  const auto& routine = attr<std::string>(call.attrs, "routine");
  const std::string which = call.outputs[0].shape[0] == 1
                                ? "the matrix"
                                : fmt::format("matrix {} of this rank's share", matrix);
  if (info < 0)
    throw Error(fmt::format("\"{}\": {} refuses its argument {}", call.name, routine, -info));
  throw Error(routine == "potrf"
                  ? fmt::format("\"{}\": {} is not positive definite: its leading minor of order "
                                "{} is not positive",
                                call.name, which, info)
                  : fmt::format("\"{}\": {} is singular: pivot {} of its LU factors is 0",
                                call.name, which, info));
}

}  // namespace shardwright::internal
