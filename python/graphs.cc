// Graphs, their tensors and their files.
#include "core/base/location.h"
#include "core/graph/graph.h"
#include "core/graph/graph_file.h"
#include "core/graph/index.h"
#include "core/op/op.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

using init::Initializer;
using internal::TensorAccess;

// The scope ends when Python calls `leave`, and not when the object is garbage-collected.
struct OpenScope {
  std::unique_ptr<Graph::Scope> scope;
};

Tensor subscript(const Tensor& x, const nb::list& keys, Location at) {
  std::vector<Subscript> subscripts;
  for (const nb::handle key : keys) {
    if (key.is_none()) {
      subscripts.emplace_back(NewAxis());
    } else if (key.is(nb::ellipsis())) {
      subscripts.emplace_back(Ellipsis());
    } else if (nb::isinstance<Slice>(key)) {
      subscripts.emplace_back(nb::cast<Slice>(key));
    } else if (nb::isinstance<Tensor>(key)) {
      subscripts.emplace_back(nb::cast<Tensor>(key));
    } else {
      subscripts.emplace_back(nb::cast<int64_t>(key));
    }
  }
  return ops::index(x, subscripts, at);
}

void bind_tensors(nb::module_& module) {
  nb::class_<Location>(module, "Location")
      .def("__init__", [](Location* self, const nb::bytes& file, int line) {
        new (self) Location(internal::location_at({file.c_str(), file.size()}, line));
      });
  nb::class_<Slice>(module, "Slice")
      .def(nb::init<std::optional<int64_t>, std::optional<int64_t>, int64_t>());
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("number", TensorAccess::value)
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("dtype", [](const Tensor& self) { return ElementType{self.dtype()}; })
      .def_prop_ro("name", &Tensor::name)
      .def_prop_ro("graph", Graph::of)
      .def_prop_ro("primitive", &Tensor::primitive)
      .def_prop_ro("is_source",
                   [](const Tensor& self) {
                     const internal::Ir& ir = *TensorAccess::ir(self);
                     return ir.producer(TensorAccess::value(self)).op->is(internal::kSource);
                   })
      .def("index", subscript,
           nb::sig("def index(self, keys: list[typing.Any], at: Location, /) -> Tensor"));
}

// The ops of core/ops/imported.cc have no public spelling.
void bind_imported_ops(nb::module_& module) {
  const auto apply = [](std::string_view op, const internal::Tensors& inputs, Attrs attrs,
                        Location at) {
    return internal::apply(TensorAccess::ir(inputs.at(0)),
                           {.op = &internal::builtin_op(op),
                            .attrs = std::move(attrs),
                            .inputs = internal::values_of(inputs)},
                           at);
  };
  module.def("custom_gradient", [=](const internal::Tensors& inputs, int64_t values, Location at) {
    return apply("CustomGradient", inputs, {{"values", values}}, at);
  });
  module.def("if_training",
             [=](const internal::Tensors& inputs, const std::string& refusal, Location at) {
               return apply("IfTraining", inputs, {{"refusal", refusal}}, at)[0];
             });
}

void bind_initializers(nb::module_& module) {
  nb::class_<Initializer>(module, "Initializer")
      .def_prop_ro("constant", [](const Initializer& self) {
        return self.kind == Initializer::Kind::kConstant ? std::optional(self.offset)
                                                         : std::nullopt;
      });
  module.def("init_constant", init::constant);
  module.def("init_uniform", init::uniform);
  module.def("init_normal", init::normal);
}

void bind_graph(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<uint64_t>())
      .def_prop_ro("identity",
                   [](const Graph& self) {
                     return reinterpret_cast<uintptr_t>(internal::GraphAccess::ir(self).get());
                   })
      .def_prop_ro("seed", &Graph::seed)
      .def("input", [](const Graph& self, const std::string& name, const Shape& shape,
                       ElementType type, std::optional<int> batch_dim,
                       Location at) { return self.input(name, shape, type.dtype, batch_dim, at); })
      .def("parameter",
           [](const Graph& self, const std::string& name, const Shape& shape, ElementType type,
              const Initializer& init, bool trainable,
              Location at) { return self.parameter(name, shape, type.dtype, init, trainable, at); })
      .def("given_parameter",
           [](const Graph& self, const std::string& name, const Array& value, bool trainable,
              Location at) { return self.parameter(name, value, trainable, at); })
      .def("buffer", [](const Graph& self, const std::string& name, const Array& value,
                        Location at) { return self.buffer(name, value, at); })
      .def("constant", &Graph::constant)
      .def("full", [](const Graph& self, const Shape& shape, double value, ElementType type,
                      Location at) { return self.full(shape, value, type.dtype, at); })
      .def("arange", [](const Graph& self, int64_t count, ElementType type,
                        Location at) { return self.arange(count, type.dtype, at); })
      .def("tensor", [](const Graph& self, const std::string& name) { return self.tensor(name); })
      .def("inputs", &Graph::inputs)
      .def("parameters", &Graph::parameters)
      .def("buffers", &Graph::buffers)
      .def("outputs", &Graph::outputs)
      .def("primitives", &Graph::primitives)
      .def("save", [](const Graph& self, const std::string& path,
                      const std::vector<Tensor>& outputs) { save(self, path, outputs); })
      .def("to_string", &Graph::to_string);
  module.def("load",
             [](const std::string& path) { return without_gil([&] { return load(path); }); });

  nb::class_<Layer>(module, "Layer")
      .def(nb::init<>())
      .def("set_stage", [](const Layer& self, int stage) { self.set_stage(stage); })
      .def("recompute", [](const Layer& self, bool mode) { self.recompute(mode); });
  nb::class_<OpenScope>(module, "Scope")
      .def("__init__",
           [](OpenScope* self, const Graph& graph, const std::string& name,
              const std::optional<Layer>& layer) {
             new (self) OpenScope{layer ? std::make_unique<Graph::Scope>(graph, name, *layer)
                                        : std::make_unique<Graph::Scope>(graph, name)};
           })
      .def("leave", [](OpenScope& self) { self.scope.reset(); });
}

}  // namespace

void bind_graphs(nb::module_& module) {
  bind_tensors(module);
  bind_imported_ops(module);
  bind_initializers(module);
  bind_graph(module);
}

}  // namespace shardwright::python
