#include "launcher/tokenizer_check.h"

#include <fmt/format.h>

#include <map>

#include "models/hf/tokenizer.h"
#include "runtime/data.h"

namespace shardwright::internal {

void check_tokenizers(const Ir& graph, const std::vector<std::string>& paths) {
  const std::vector<Prepared> all = prepared_among(paths);
  const std::filesystem::path own = all.empty() ? "" : hf::tokenizer_of(graph.provenance);
  std::map<int64_t, std::string> hashes;
  for (const Prepared& data : all) {
    const auto& [name, size, hash] = data.tokenizer();
    if (!hashes.contains(size))
      hashes[size] = own.empty() ? all[0].tokenizer().hash : hf::vocabulary_hash(own, size);
    if (hash == hashes[size]) continue;
    refuse_file(data.folder(),
                fmt::format("was prepared with the tokenizer of \"{}\", whose tokens are not those "
                            "of \"{}\". Prepare it again with the model's",
                            name, own.empty() ? all[0].tokenizer().name : own.string()));
  }
}

}  // namespace shardwright::internal
