#include "kernels/schedule/schedule.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"

namespace shardwright::internal::codegen {

LoopSchedule::LoopSchedule(const Shape& extents) {
  for (const int64_t extent : extents) loops_.push_back(add_axis(extent));
}

LoopSchedule::Relation LoopSchedule::split(int loop, int64_t factor) {
  if (factor < 1) throw ValueError(fmt::format("split: the factor {} is not positive.", factor));
  if (loops_.size() == 64) throw ValueError("split: a schedule has at most 64 loops.");
  const int place = position(loop);
  const Relation parts{true, loop, add_axis(divide_up(extent(loop), factor)), add_axis(factor)};
  remove_loop(loop);
  loops_.insert(loops_.begin() + place, {parts.outer, parts.inner});
  relations_.push_back(parts);
  return parts;
}

LoopSchedule::Relation LoopSchedule::split_into(int loop, int64_t parts) {
  const Relation made = split(loop, std::max<int64_t>(divide_up(extent(loop), parts), 1));
  axes_[made.outer].extent = parts;
  return made;
}

int LoopSchedule::fuse(const std::vector<int>& loops) {
  if (loops.empty()) return *loops_.insert(loops_.begin(), add_axis(1));
  int outer = loops.front();
  for (size_t k = 1; k < loops.size(); ++k) {
    remove_loop(loops[k]);
    const int place = position(outer);
    const int whole = add_axis(extent(outer) * extent(loops[k]));
    remove_loop(outer);
    loops_.insert(loops_.begin() + place, whole);
    relations_.push_back({false, whole, outer, loops[k]});
    outer = whole;
  }
  return outer;
}

void LoopSchedule::reorder(const std::vector<int>& loops) {
  auto next = loops_.begin();
  for (const int loop : loops) {
    const auto place = loops_.begin() + position(loop);
    if (place < next) throw ValueError(fmt::format("reorder: axis {} is named twice.", loop));
    std::rotate(next++, place, place + 1);
  }
}

void LoopSchedule::bind(int loop, LoopKind kind) { axes_[loops_[position(loop)]].kind = kind; }

void LoopSchedule::rfactor(int loop) { axes_[loops_[position(loop)]].factored = true; }

void LoopSchedule::cache(int term, int loop) { caches_[term] = loops_[position(loop)]; }

int LoopSchedule::position(int loop) const {
  const auto place = std::find(loops_.begin(), loops_.end(), loop);
  if (place == loops_.end()) {
    throw ValueError(fmt::format("Axis {} is not a loop: it is unknown, split or fused.", loop));
  }
  return static_cast<int>(place - loops_.begin());
}

std::vector<Bits> LoopSchedule::deciding_loops() const {
  std::vector<Bits> deciding(axes_.size());
  for (int place = 0; place < loops_.size(); ++place) deciding[loops_[place]] = bit(place);
  for (auto step = relations_.rbegin(); step != relations_.rend(); ++step) {
    if (step->is_split) {
      deciding[step->whole] = deciding[step->outer] | deciding[step->inner];
    } else {
      deciding[step->outer] = deciding[step->inner] = deciding[step->whole];
    }
  }
  return deciding;
}

std::vector<int> LoopSchedule::axis_values(TermPool& pool, const std::vector<int>& steps) const {
  std::vector<int> values(axes_.size(), -1);
  for (size_t place = 0; place < loops_.size(); ++place) values[loops_[place]] = steps[place];
  for (auto step = relations_.rbegin(); step != relations_.rend(); ++step) {
    const int64_t factor = extent(step->inner);
    if (step->is_split && values[step->outer] >= 0 && values[step->inner] >= 0) {
      values[step->whole] = pool.multiply_add(values[step->outer], factor, values[step->inner]);
    } else if (!step->is_split && values[step->whole] >= 0) {
      values[step->outer] = pool.apply(Code::kDiv, {values[step->whole], pool.integer(factor)});
      values[step->inner] = pool.apply(Code::kMod, {values[step->whole], pool.integer(factor)});
    }
  }
  return values;
}

std::optional<int> LoopSchedule::partial_loop() const {
  for (const int loop : loops_) {
    if (axes_[loop].factored && axes_[loop].kind == LoopKind::kBlock) return loop;
  }
  return std::nullopt;
}

int LoopSchedule::add_axis(int64_t extent) {
  axes_.push_back({extent});
  return axis_count() - 1;
}

void LoopSchedule::remove_loop(int loop) {
  const int place = position(loop);
  if (axes_[loop].kind != LoopKind::kSerial || axes_[loop].factored) {
    throw ValueError(fmt::format("Axis {} is bound or factored: split and fuse it first.", loop));
  }
  loops_.erase(loops_.begin() + place);
}

}  // namespace shardwright::internal::codegen
