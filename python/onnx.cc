// ONNX models and operators.
#include "models/onnx/onnx.h"

#include "python/binding.h"

namespace shardwright::python {
namespace {

using Names = std::vector<std::string>;

onnx::Node node_of(const std::string& op, const std::vector<std::optional<Tensor>>& inputs,
                   const nb::typed<nb::dict, nb::str, nb::any>& attributes, size_t outputs,
                   int64_t opset, const std::string& name) {
  onnx::Node node{.op = op, .outputs = outputs, .opset = opset, .name = name};
  for (const std::optional<Tensor>& input : inputs) node.inputs.push_back(input.value_or(Tensor()));
  for (const auto& [key, value] : attributes) {
    const auto text = nb::cast<std::string>(key);
    const std::optional<Attr> attr = to_attr(value);
    if (!attr)
      throw TypeError(fmt::format(
          "the attribute \"{}\" must be a number, a string or a list of numbers", text));
    node.attributes[text] = *attr;
  }
  return node;
}

nb::list rows_of(const std::vector<onnx::Schema::Parameter>& parameters) {
  nb::list rows;
  for (const auto& [name, type, dtypes, optional, variadic] : parameters) {
    Names names;
    for (const DType dtype : dtypes) names.push_back(to_string(dtype));
    rows.append(nb::make_tuple(name, type, nb::tuple(nb::cast(names)), optional, variadic));
  }
  return rows;
}

nb::typed<nb::tuple, nb::any, nb::ellipsis> schema_of(const std::string& op, int64_t opset) {
  const onnx::Schema& schema = onnx::schema(op, opset);
  nb::list attributes;
  for (const auto& [name, one] : schema.attributes)
    attributes.append(nb::make_tuple(name, one.kind, one.required,
                                     one.fallback ? from_attr(*one.fallback) : nb::none()));
  return nb::make_tuple(schema.since, rows_of(schema.inputs), rows_of(schema.outputs), attributes);
}

}  // namespace

void bind_onnx(nb::module_& module) {
  nb::class_<onnx::LoadOptions>(module, "OnnxOptions")
      .def(nb::init<Arrays, std::map<std::string, int64_t>,
                    std::map<std::string, std::optional<int>>, Names, Names, Names, Names, uint64_t,
                    Names, Names>());
  nb::class_<onnx::Model>(module, "OnnxModel")
      .def("__init__",
           [](onnx::Model* self, const std::string& path, const onnx::LoadOptions& options,
              Location at) {
             new (self) onnx::Model(without_gil([&] { return onnx::load(path, options, at); }));
           })
      .def_ro("graph", &onnx::Model::graph, nb::rv_policy::copy)
      .def_ro("inputs", &onnx::Model::inputs, nb::rv_policy::copy)
      .def_ro("outputs", &onnx::Model::outputs, nb::rv_policy::copy)
      .def("save", [](const onnx::Model& self, const std::string& path, const Arrays& values) {
        self.save(path, values);
      });
  nb::class_<onnx::Node>(module, "OnnxNode")
      .def(nb::new_(&node_of))
      .def("apply", onnx::apply)
      .def("check", onnx::check_op);
  module.def("onnx_opset", onnx::latest_opset);
  module.def("onnx_operators", onnx::operators);
  module.def("onnx_schema", schema_of);
}

}  // namespace shardwright::python
