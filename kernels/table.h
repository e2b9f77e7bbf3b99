// Tables with an entry for each kind of call. No file lists the entries: the build finds each
// definition of the form `EntryType some_name() {` in a folder, and writes the table from those
// (see write_table.cmake). Unlike a static initialiser, such an entry cannot be dropped by the
// linker from a static library.
#pragma once

#include <vector>

#include "core/device/call.h"

namespace shardwright::internal {

// Null if the table has no entry for that kind.
template <typename TableEntry>
const TableEntry* find_entry(const std::vector<TableEntry>& table, CallKind kind) {
  for (const TableEntry& entry : table) {
    if (entry.kind == kind) return &entry;
  }
  return nullptr;
}

}  // namespace shardwright::internal
