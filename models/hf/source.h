// A model from a Hugging Face folder, or from a bare config.json.
#pragma once

#include "models/hf/config.h"
#include "models/hf/tokenizer.h"
#include "models/hf/weights.h"

namespace shardwright::internal::hf {

constexpr int kRecordVersion = 2;

struct Source {
  Description description;
  std::filesystem::path folder;
  Weights weights = {};       // If it is empty, the weights are random.
  std::string name = {};      // Its name on the hub, if it came from there.
  std::string revision = {};  // As the user named it. The folder's name is the commit.
  // The tokenizer that the model is trained with, if that is not the one in its folder.
  std::optional<Tokenizer> tokenizer = std::nullopt;
  int64_t stored_vocab = 0;  // Rows of the tables in its files, which may since have grown.
  // With only shapes, the type of the weights that training would find in the folder.
  std::optional<DType> stored_type = std::nullopt;
};

// With `only_shapes`, a folder needs no weights, and any that it has only say whether the head is
// tied. `earlier` is the record of the checkpoint that the job goes on from, if there is one; the
// model then has the tokens added to it.
Source open_source(const std::filesystem::path& path, bool only_shapes,
                   const std::string& earlier = "");

// Has the model use the tokenizer in `folder`, and grows its tables to that size. One that does not
// begin with all the tokens of the model's own is a ValueError.
void use_tokenizer(Source& source, const std::filesystem::path& folder);

// `config` is the source's, with any batch and sequence.
models::LanguageModel build(const Source& source, const models::Config& config, uint64_t seed);
// Builds a preset with a record, so that it too can be exported.
models::LanguageModel build_preset(const models::Config& config, uint64_t seed);

// Sets each kind of dropout that the model's family has.
void set_dropout(models::Config& config, double p);

// What an export needs beside the parameters, as JSON. docs/formats.md has its keys.
std::string record_of(const Source& source, const models::Config& config);
// The record of a preset. It is empty if `transformers` has no such model.
std::string record_of(const models::Config& config);

}  // namespace shardwright::internal::hf
