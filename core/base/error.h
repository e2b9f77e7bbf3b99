// The errors that the library throws. It never exits.
#pragma once

#include <stdexcept>

namespace shardwright {

// The base of every error below, and itself a failure while running.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An argument or an input file has a wrong value.
class ValueError : public Error {
 public:
  using Error::Error;
};

// An argument has a wrong type, or a tensor a wrong element type.
class TypeError : public Error {
 public:
  using Error::Error;
};

// A plan cannot be made, or does not pass the plan check.
class PlanError : public Error {
 public:
  using Error::Error;
};

// A place in the user's program. As a default argument, it is the place of the call.
struct Location {
  explicit Location(const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file(file), line(line) {}

  const char* file;  // Never freed.
  int line;
};

}  // namespace shardwright
