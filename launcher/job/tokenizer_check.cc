#include "launcher/job/tokenizer_check.h"

#include <fmt/format.h>

#include <map>

#include "models/hf/record.h"
#include "models/hf/source.h"
#include "runtime/data/data.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

hf::Tokenizer identity_of(const Prepared& data) {
  return {{}, data.tokenizer().size, data.tokenizer().hash};
}

// The folder of the data's tokenizer, if that is still there and has only added tokens to `own`.
std::optional<fs::path> find_extension(const Prepared& data, const hf::Vocabulary& own) {
  if (data.tokenizer().size <= own.size()) return std::nullopt;
  const fs::path folder = hf::tokenizer_folder_of(data.folder());
  const std::optional<hf::Vocabulary> theirs = hf::Vocabulary::in(folder);
  const bool extends = theirs && theirs->begins_with(identity_of(data)) &&
                       theirs->hash(own.size()) == own.hash(own.size());
  return extends ? std::optional(folder) : std::nullopt;
}

[[noreturn]] void refuse_tokens(const Prepared& data, const std::string& other,
                                const std::optional<hf::Vocabulary>& own) {
  const std::string& name = data.tokenizer().name;
  if (own && find_extension(data, *own)) {
    refuse_file(
        data.folder(),
        fmt::format("was prepared with the tokenizer of \"{}\", which adds tokens to \"{}\", "
                    "and the embeddings are resized only as a model is imported. Give that "
                    "tokenizer= to from_pretrained; or for a checkpoint, export it and "
                    "train the export",
                    name, other));
  }
  const bool may_extend =
      own && data.tokenizer().size > own->size() && hf::tokenizer_folder_of(data.folder()).empty();
  refuse_file(
      data.folder(),
      fmt::format("was prepared with the tokenizer of \"{}\", whose tokens are not those "
                  "of \"{}\". Prepare it again with the model's{}",
                  name, other,
                  may_extend ? "; or if it only adds tokens, put it back where it was" : ""));
}

}  // namespace

void check_tokenizers(const Ir& graph, const std::vector<std::string>& paths) {
  const std::vector<Prepared> all = prepared_among(paths);
  if (all.empty()) return;
  const hf::ModelOrigin origin = hf::origin_in(graph.provenance);
  fs::path folder = origin.tokenizer ? origin.tokenizer->folder : origin.folder;
  std::optional<hf::Vocabulary> own = hf::Vocabulary::in(folder);
  // Without the model's tokenizer, only the hash of all its tokens is known.
  if (origin.tokenizer && !(own && own->begins_with(*origin.tokenizer)))
    own = hf::Vocabulary::in(folder = origin.folder);
  std::map<int64_t, std::string> hashes;
  if (origin.tokenizer) hashes[origin.tokenizer->size] = origin.tokenizer->hash;
  for (const Prepared& data : all) {
    const auto& [name, size, hash] = data.tokenizer();
    if (!hashes.contains(size)) hashes[size] = own ? own->hash(size) : all[0].tokenizer().hash;
    if (hash != hashes[size])
      refuse_tokens(data, own ? (folder / hf::kTokenizerName).string() : all[0].tokenizer().name,
                    own);
  }
}

void check_templates(const Ir& graph, const std::vector<std::string>& paths) {
  if (!graph.provenance.empty()) describe_prepared(paths);
}

void add_tokens_of(const std::vector<std::string>& paths, hf::Source& source) {
  const std::vector<Prepared> all = prepared_among(paths);
  // Without the model's own tokenizer, one that adds tokens cannot be told from a wrong one.
  const std::optional<hf::Vocabulary> own =
      all.empty() ? std::nullopt : hf::Vocabulary::in(source.folder);
  if (!own) return;
  const Prepared& largest = *std::ranges::max_element(
      all, {}, [](const Prepared& data) { return data.tokenizer().size; });
  if (const std::optional<fs::path> folder = find_extension(largest, *own)) {
    hf::use_tokenizer(source, *folder);
  } else if (largest.tokenizer().size > source.stored_vocab &&
             own->begins_with(identity_of(largest))) {
    hf::use_tokenizer(source, source.folder);
  }
}

std::string describe_prepared(const std::vector<std::string>& paths) {
  std::vector<fs::path> folders;
  for (const Prepared& data : prepared_among(paths)) folders.push_back(data.folder());
  return hf::describe_data(folders);
}

}  // namespace shardwright::internal
