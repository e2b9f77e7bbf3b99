// The marks that degrees of parallelism stand for. The planner derives the rest from them.
#include <fmt/format.h>

#include <numeric>

#include "models/parallel.h"

namespace shardwright::models {
namespace {

void shard(const LanguageModel& model, const std::string& pattern, const Strategy& strategy) {
  for (const Primitive& primitive : model.graph.primitives(pattern)) primitive.shard(strategy);
}

// Heads, the hidden layer and the vocabulary are cut `tp` ways; neighbouring ranks share a sample.
void mark_cuts(const LanguageModel& model, int64_t dp, int64_t tp) {
  const Config& config = model.config;
  // Key heads are cut as far as they divide, and then the query heads that share each one.
  const int64_t group = config.heads / config.kv_heads;
  const int64_t kv = group == 1 || tp < config.kv_heads ? tp : std::gcd(tp, config.kv_heads);
  if (tp > config.heads) {
    throw ValueError(
        fmt::format("tp={} is more than the model's {} attention heads, which would leave "
                    "devices idle. Use at most tp={}.",
                    tp, config.heads, config.heads));
  }
  const Layout heads({dp, kv, tp / kv}, {"dp", "kv", "group"});
  const Sharding keys = heads({"dp", "None", "kv", "None"});
  shard(model, "blocks.*.attn.mix", {heads({"dp", "None", {"kv", "group"}, "None"}), keys, keys});

  const Layout layout({dp, tp}, {"dp", "tp"});
  const Sharding stream = layout({"dp", "None", "None"});
  const Sharding rows = layout({"tp", "None"});
  shard(model, "embed", {rows, layout({"dp", "None"})});
  shard(model, "blocks.*.mlp.up", {stream, layout({"None", "tp"})});
  shard(model, "blocks.*.mlp.gate", {stream, layout({"None", "tp"})});
  shard(model, "blocks.*.mlp.down", {layout({"dp", "None", "tp"}), rows});
  shard(model, "head", {stream, rows});
}

void mark_stages(const LanguageModel& model, int pp) {
  const int64_t layers = model.config.layers;
  if (pp > layers) {
    throw ValueError(
        fmt::format("pp={} is more than the model's {} layers, and a stage needs at least "
                    "one. Use at most pp={}.",
                    pp, layers, layers));
  }
  model.graph.primitives("embed").at(0).set_stage(0);
  // The last stage also has the head, so it is the earlier ones that take a spare layer.
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto stage = static_cast<int>(layer * pp / layers);
    model.graph.primitives(fmt::format("blocks.{}.norm1", layer)).at(0).set_stage(stage);
  }
}

void mark_recompute(const LanguageModel& model, Recompute recompute) {
  const auto set = [&](const char* pattern, bool mode) {
    for (const Primitive& primitive : model.graph.primitives(pattern)) primitive.recompute(mode);
  };
  if (recompute == Recompute::kSelective) {
    set("blocks.*.norm[12]", true);
    set("blocks.*.mlp.act*", true);
  } else if (recompute == Recompute::kFull) {
    set("blocks.*", true);
    set("blocks.*.output", false);
  }
}

}  // namespace

void mark(const LanguageModel& model, const Parallel& parallel) {
  if (parallel.automatic) return;
  if (parallel.tp > 1) mark_cuts(model, parallel.dp, parallel.tp);
  if (parallel.pp > 1) mark_stages(model, parallel.pp);
  mark_recompute(model, parallel.recompute);
}

}  // namespace shardwright::models
