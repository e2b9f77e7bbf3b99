// Prefetches the next step's feeds while a device is busy with this one's.
#pragma once

#include <deque>

#include "runtime/data/data_source.h"

namespace shardwright::internal {

class ReadAhead {
 public:
  explicit ReadAhead(StepReaders readers) : readers_(std::move(readers)) {}

  // Returns a reader that serves prefetched boxes from memory, and reads any other. It is valid
  // until the next call of either method.
  Reader reader(int64_t step);

  // Prefetches for the next step the boxes that the last reader was asked for, up to 512 MiB. An
  // error is left for that step to meet.
  void read_next();

 private:
  struct Part {
    std::string name;
    Box box;
    Array data;
  };

  StepReaders readers_;
  int64_t step_ = 0;  // The step of the last reader, or after `read_next` the step of `ahead_`.
  std::vector<Part> asked_;
  std::deque<Part> ahead_;
};

}  // namespace shardwright::internal
