// The marks that degrees of parallelism stand for. The planner derives the rest from them.

#include "core/graph/marks.h"

#include <fmt/format.h>

#include <numeric>

#include "core/graph/primitive.h"
#include "models/layers.h"
#include "models/parallel.h"

namespace shardwright::models {
namespace {

// Neighbouring ranks share a sample: the device matrix is [dp, ep, cp, tp].
class Strategies {
 public:
  Strategies(const LanguageModel& model, const Parallel& parallel)
      : model_(model),
        config_(model.config),
        p_(parallel),
        layout_({p_.dp, p_.ep, p_.cp, p_.tp}, {"dp", "ep", "cp", "tp"}),
        stream_(layout_({batch_, "cp", "None"})),
        hidden_(layout_({batch_, "cp", "tp"})),
        rows_(layout_({"tp", "None"})),
        columns_(layout_({"None", "tp"})) {
    if (p_.sp) scattered_ = {layout_({batch_, {"cp", "tp"}, "None"})};
  }

  // Heads, the hidden layer and the vocabulary are cut `tp` ways, and sequences `cp` ways.
  void mark() const {
    mark_attention();
    shard("embed", {rows_, layout_({batch_, "cp"})}, scattered_);
    shard("head", {stream_, rows_});
    if (config_.experts > 0) return mark_experts();
    shard("blocks.*.mlp.up", {stream_, columns_});
    shard("blocks.*.mlp.gate", {stream_, columns_});
    shard("blocks.*.mlp.down", {hidden_, rows_}, scattered_);
  }

 private:
  void shard(const std::string& pattern, const Strategy& in, const Strategy& out = {}) const {
    for (const Primitive& primitive : model_.graph.primitives(pattern)) primitive.shard(in, out);
  }

  // Attention needs whole sequences, so there `cp` cuts the heads too. Key heads are cut as far as
  // they divide, and then the query heads that share each one.
  void mark_attention() const {
    if (int64_t{p_.tp} * p_.cp > config_.heads) {
      const char* const what = p_.cp > 1 ? "tp*cp" : "tp";
      throw ValueError(
          fmt::format("{0}={1} is more than the model's {2} attention heads, which would leave "
                      "devices idle. Use at most {0}={2}.",
                      what, p_.tp * p_.cp, config_.heads));
    }
    const bool grouped = config_.heads > config_.kv_heads;
    const int64_t kv =
        !grouped || p_.tp < config_.kv_heads ? p_.tp : std::gcd<int64_t>(p_.tp, config_.kv_heads);
    const int64_t cp_kv = grouped ? std::gcd<int64_t>(p_.cp, config_.kv_heads / kv) : p_.cp;
    const Layout heads({p_.dp, p_.ep, cp_kv, p_.cp / cp_kv, kv, p_.tp / kv},
                       {"dp", "ep", "cp_kv", "cp_group", "kv", "group"});
    const Sharding keys = heads({batch_, "None", {"kv", "cp_kv"}, "None"});
    const Sharding queries = heads({batch_, "None", {"kv", "cp_kv", "group", "cp_group"}, "None"});
    const std::vector<Primitive> mixes = model_.graph.primitives("blocks.*.attn.mix");
    for (int64_t layer = 0; layer < std::ssize(mixes); ++layer) {
      Strategy inputs = {queries, keys, keys};
      if (config_.packed || models::layers::window_of(config_, layer) > 0) {
        inputs.push_back(config_.attention_dropout == 0 ? heads({batch_, "None"})
                                                        : heads({batch_, "None", "None", "None"}));
      }
      mixes[layer].shard(inputs);
    }
    if (!p_.sp && p_.cp == 1) return;
    // These would otherwise follow the cut of the sequence.
    shard("blocks.*.attn.q", {stream_, columns_});
    shard("blocks.*.attn.[kv]",
          {heads({batch_, {"cp_kv", "cp_group"}, "None"}), heads({"None", "kv"})});
    shard("blocks.*.attn.qkv", {stream_, columns_.in_blocks(1, 3)});
    shard("blocks.*.attn.out", {hidden_, rows_}, scattered_);
  }

  // Between these two layouts of the slots lies an all-to-all.
  void mark_experts() const {
    const Sharding by_sample = layout_({batch_, "None", "None", "None"});
    const Sharding by_expert = layout_({"dp", "ep", "cp", "None"});
    const Sharding samples = layout_({batch_, "None", "None"});
    const Sharding tokens = p_.sp ? scattered_[0] : stream_;
    shard("blocks.*.mlp.dispatch", {samples, samples});
    shard("blocks.*.mlp.up", {by_expert, layout_({"ep", "None", "tp"})});
    shard("blocks.*.mlp.gate", {by_expert, layout_({"ep", "None", "tp"})});
    shard("blocks.*.mlp.down", {layout_({"dp", "ep", "cp", "tp"}), layout_({"ep", "tp", "None"})});
    shard("blocks.*.mlp.combine", {by_sample, tokens, tokens});
  }

  const LanguageModel& model_;
  const Config& config_;
  const Parallel& p_;
  Layout::Names batch_ = {"dp", "ep"};
  Layout layout_;
  Sharding stream_;
  Sharding hidden_;
  Sharding rows_;
  Sharding columns_;
  Strategy scattered_;  // How a product that sums over `tp` ends; by default, in an all-reduce.
};

void mark_stages(const LanguageModel& model, const Parallel& parallel) {
  const int64_t layers = model.config.layers;
  const int64_t stages = int64_t{parallel.pp} * parallel.virtual_stages;
  if (stages > layers) {
    throw ValueError(
        fmt::format("{0}={1} is more than the model's {2} layers, and a stage needs at least "
                    "one. Use at most {0}={2}.",
                    parallel.virtual_stages > 1 ? "pp*virtual" : "pp", stages, layers));
  }
  model.graph.primitives("embed").at(0).set_stage(0);
  // The last stage also has the head, so it is the earlier ones that take a spare layer.
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto stage = static_cast<int>(layer * stages / layers);
    model.graph.primitives(fmt::format("blocks.{}.norm1", layer)).at(0).set_stage(stage);
  }
}

void mark_recompute(const LanguageModel& model, Recompute recompute) {
  // A primitive that the user has marked with recompute(False) stays so.
  const auto set = [&](const char* pattern, bool mode) {
    for (const Primitive& primitive : model.graph.primitives(pattern)) {
      if (shardwright::internal::PrimitiveAccess::marks(primitive)->recompute.value_or(true))
        primitive.recompute(mode);
    }
  };
  if (recompute == Recompute::kSelective) {
    set("blocks.*.norm[12]", true);
    set("blocks.*.mlp.act*", true);
  } else if (recompute == Recompute::kFull) {
    set("blocks.*", true);
    set("blocks.*.output", false);
    set("blocks.*.mlp.balance", false);
  }
}

}  // namespace

void mark(const LanguageModel& model, const Parallel& parallel) {
  if (parallel.automatic) return;
  if (parallel.ep > std::max<int64_t>(model.config.experts, 1)) {
    throw ValueError(fmt::format("ep={} is more than the model's {} experts", parallel.ep,
                                 model.config.experts));
  }
  if (parallel.tp > 1 || parallel.cp > 1 || parallel.ep > 1) Strategies(model, parallel).mark();
  if (parallel.pp > 1) mark_stages(model, parallel);
  mark_recompute(model, parallel.recompute);
}

}  // namespace shardwright::models
