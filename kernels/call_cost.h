// What a call costs: its bytes and FLOPs, and the rates by which its time is predicted.
#pragma once

#include <cstdint>

#include "core/device/call.h"

namespace shardwright::internal {

// The bytes that a call must read and write, each element counted once.
int64_t memory_bytes(const Call& call);

// The FLOPs in a call's matmuls. Causal attention counts as half.
int64_t matrix_flops(const Call& call);

// c[batch, m, n] = a[batch, m, k] b[batch, k, n]
struct MatmulShape {
  double batch = 1;
  double m = 1;
  double n = 1;
  double k = 1;
};

// The seconds that one device takes for each kind of work, without the launch. `width` is an
// element's bytes. parallel/cost/timing.h has the model.
class KernelTimes {
 public:
  virtual ~KernelTimes() = default;
  virtual double matmul(const MatmulShape& shape, int64_t width) const = 0;
  virtual double attention(double flops, double keys, int64_t width) const = 0;
  virtual double loops(double bytes, double operations) const = 0;
};

// From [batch, m, n, k].
MatmulShape matmul_shape(const Shape& sizes);

}  // namespace shardwright::internal
