#pragma once

// Compiles a function for several instruction sets, of which the loader picks one.
#if defined(__x86_64__) && !defined(__clang__)
#define SHARDWRIGHT_FOR_EACH_CPU \
  [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define SHARDWRIGHT_FOR_EACH_CPU
#endif
