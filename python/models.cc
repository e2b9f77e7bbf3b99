// The built-in models, and those of Hugging Face.
#include "models/hf/source.h"
#include "models/hf/tokenizer.h"
#include "models/lora.h"
#include "models/parallel.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

namespace hf = internal::hf;

// The logits, the loss, and the other fields of Python's LanguageModel.
using Marked = std::tuple<Tensor, Tensor, int, int, int, int, int, std::string>;
using Size = std::optional<int64_t>;

// What `preset` and `from_pretrained` are both told.
struct Request {
  Size batch;
  Size seq;
  uint64_t seed = 0;
  std::optional<std::string> parallel;
  int devices = 0;
  bool packed = false;
  std::optional<double> dropout;
  std::optional<Lora> lora;
};

models::Config adjusted(models::Config config, const Request& request) {
  config.batch = request.batch.value_or(config.batch);
  config.seq = request.seq.value_or(config.seq);
  config.packed = request.packed;
  if (request.dropout) hf::set_dropout(config, *request.dropout);
  return config;
}

Marked marked(models::LanguageModel model, const Request& request) {
  if (request.lora) model = add_lora(model, *request.lora);
  models::Parallel parallel = models::parse_parallel(request.parallel.value_or("auto"),
                                                     request.devices, model.config.batch);
  if (request.parallel) parallel = models::mark(model, parallel);
  return {model.logits,
          model.loss,
          parallel.devices(),
          parallel.num_micro_batches,
          parallel.zero,
          parallel.zero_group,
          parallel.virtual_stages,
          std::string(internal::name_of(parallel.pipeline_schedule))};
}

Marked preset(const std::string& name, const Request& request) {
  return marked(hf::build_preset(adjusted(models::preset(name), request), request.seed), request);
}

Marked pretrained(const std::string& path, const std::string& hub_name, const Request& request,
                  const std::string& revision, const std::string& tokenizer) {
  hf::Source source = hf::open_source(path, /*only_shapes=*/false);
  source.name = hub_name;
  source.revision = revision;
  if (!tokenizer.empty()) hf::use_tokenizer(source, tokenizer);
  return marked(hf::build(source, adjusted(source.description.config, request), request.seed),
                request);
}

}  // namespace

void bind_models(nb::module_& module) {
  using nb::arg;
  nb::class_<Lora>(module, "Lora")
      .def(nb::init<int64_t, double, double, std::vector<std::string>>());
  nb::class_<Request>(module, "ModelRequest")
      .def(nb::init<Size, Size, uint64_t, std::optional<std::string>, int, bool,
                    std::optional<double>, std::optional<Lora>>(),
           arg("batch").none(), arg("seq").none(), arg("seed"), arg("parallel").none(),
           arg("devices"), arg("packed"), arg("dropout").none(), arg("lora").none());
  module.def("add_lora", nb::overload_cast<const std::vector<Tensor>&, const Lora&>(add_lora));
  module.def("vocabulary_hash", [](const std::string& path, int64_t count) {
    return hf::vocabulary_hash(path, count);
  });
  module.def("preset_names", models::preset_names);
  module.def("preset", preset);
  module.def("pretrained", pretrained);
}

}  // namespace shardwright::python
