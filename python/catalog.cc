// The ops' classes, functions and methods, and calls of them.
#include "core/op/catalog.h"

#include <nanobind/stl/variant.h>

#include "core/op/op.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

using internal::Arguments;
using internal::Callable;
using internal::Given;
using internal::Overload;
using internal::Parameter;
using internal::TensorAccess;

Given to_argument(nb::handle value) {
  if (value.is_none()) return std::monostate();
  if (nb::isinstance<Tensor>(value)) return nb::cast<Tensor>(value);
  if (std::optional<Attr> attr = to_attr(value)) return *std::move(attr);
  if (nb::isinstance<nb::list>(value)) {
    if (std::vector<Tensor> tensors; nb::try_cast(value, tensors, /*convert=*/false))
      return tensors;
    if (std::vector<std::pair<int64_t, int64_t>> pairs; nb::try_cast(value, pairs)) {
      Shape flat;
      for (const auto& [before, after] : pairs) flat.insert(flat.end(), {before, after});
      return internal::Pairs{flat};
    }
  }
  return internal::Foreign{nb::inst_name(value).c_str()};
}

void make_arguments(Arguments* self, const nb::list& positional, const nb::dict& named,
                    Location at) {
  Arguments arguments{.location = at};
  for (const nb::handle value : positional) arguments.positional.push_back(to_argument(value));
  for (const auto& [name, value] : named) {
    arguments.named.emplace_back(nb::cast<std::string>(name), to_argument(value));
  }
  new (self) Arguments(std::move(arguments));
}

// An op such as Split gives a list, even if it has only one result.
std::variant<Tensor, std::vector<Tensor>> results(std::vector<Tensor> tensors) {
  const Tensor& first = tensors.at(0);
  const internal::Op& op = *TensorAccess::ir(first)->producer(TensorAccess::value(first)).op;
  if (tensors.size() == 1 && !op.is(internal::kList)) return first;
  return tensors;
}

}  // namespace

void bind_catalog(nb::module_& module) {
  nb::class_<Arguments>(module, "Arguments")
      .def("__init__", make_arguments,
           nb::sig("def __init__(self, positional: list[typing.Any], "
                   "named: dict[str, typing.Any], at: Location, /) -> None"));
  nb::class_<Parameter>(module, "Parameter")
      .def_ro("name", &Parameter::name)
      .def_prop_ro("kind",
                   [](const Parameter& self) {
                     return self.kind == internal::Kind::kRest ? "Tensor..."
                                                               : std::string(describe(self.kind));
                   })
      .def_prop_ro("default", [](const Parameter& self) {
        return self.fallback ? std::optional(self.fallback_text) : std::nullopt;
      });
  nb::class_<Overload>(module, "Overload")
      .def_prop_ro("parameters", [](const Overload& self) { return self.parameters; })
      .def_ro("reflected", &Overload::reflected)
      .def_prop_ro("doc", [](const Overload& self) { return self.op->doc_text; })
      .def_prop_ro("op", [](const Overload& self) { return self.op->name; })
      .def_prop_ro("inputs", [](const Overload& self) { return self.op->input_names; })
      .def_prop_ro("family", [](const Overload& self) { return std::string(self.op->family); })
      .def_prop_ro("gives_list", [](const Overload& self) { return self.op->is(internal::kList); })
      .def("describe",
           [](const Overload& self, const std::string& name) { return describe(name, self); });
  nb::class_<Callable>(module, "Callable")
      .def_ro("name", &Callable::name)
      .def_prop_ro("overloads", [](const Callable& self) { return self.overloads; })
      .def("construct", internal::construct)
      .def("accepts", internal::accepts)
      .def("call", [](const Callable& self, const Arguments& arguments) {
        return results(internal::call(self, arguments));
      });
  module.def("apply", [](const Primitive& primitive, const Arguments& arguments) {
    return results(internal::apply(primitive, arguments));
  });
  module.def("classes", [] { return internal::catalog().classes; });
  module.def("functions", [] { return internal::catalog().functions; });
  module.def("methods", [] { return internal::catalog().methods; });
}

}  // namespace shardwright::python
