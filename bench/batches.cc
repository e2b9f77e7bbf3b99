// Writes the batches that `shardwright train` would read, so that a peer can train on the same:
// for each step, its tokens and then its targets, as int32.
#include <iostream>

#include "core/io/files.h"
#include "runtime/data/data.h"

int main(int argc, char** argv) {
  using namespace shardwright::internal;
  if (argc != 6) {
    std::cerr << "usage: batches FILE VOCABULARY SEQ BATCH STEPS\n";
    return 2;
  }
  const DataOptions options{
      {argv[1]}, std::stoll(argv[2]), std::stoll(argv[3]), std::stoll(argv[4])};
  const TokenData data(options);
  for (int64_t step = 1; step <= std::stoll(argv[5]); ++step) {
    for (const char* name : {"tokens", "targets"})
      std::cout << as_text(data.reader(step)(name, {{0, options.batch}, {0, options.seq}}).bytes());
  }
}
