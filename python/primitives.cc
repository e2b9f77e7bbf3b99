// Primitives, their attributes and their strategies.
#include "core/graph/graph.h"
#include "core/op/catalog.h"
#include "core/op/op.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

using internal::Arguments;
using internal::PrimitiveAccess;
using internal::TensorAccess;

uintptr_t identity_of(const Primitive& primitive) {
  return reinterpret_cast<uintptr_t>(PrimitiveAccess::marks(primitive).get());
}

// The package finds the subclass's instance by its identity, so the marks own no Python object.
void override_check_elim(const Primitive& primitive) {
  PrimitiveAccess::override_check_elim(primitive, [identity = identity_of(primitive)](
                                                      const std::vector<Tensor>& inputs) {
    const nb::gil_scoped_acquire acquire;
    const nb::object ask = nb::module_::import_("shardwright._graph").attr("_check_elim");
    return nb::cast<std::optional<Tensor>>(ask(identity, nb::cast(inputs, nb::rv_policy::copy)));
  });
}

// Numbers and settings may be among the arguments, so the call is tried in a graph of its own.
std::optional<Tensor> builtin_check_elim(const Primitive& primitive, Arguments arguments) {
  if (PrimitiveAccess::op(primitive).is(internal::kUserDefined)) return std::nullopt;
  const Graph trial;
  std::vector<Tensor> given;
  const auto replace = [&](Tensor& tensor) {
    given.push_back(tensor);
    tensor = trial.input(std::to_string(given.size()), tensor.shape(), tensor.dtype());
  };
  for (internal::Given& argument : arguments.positional) {
    if (auto* tensor = std::get_if<Tensor>(&argument)) replace(*tensor);
    if (auto* list = std::get_if<std::vector<Tensor>>(&argument)) {
      std::for_each(list->begin(), list->end(), replace);
    }
  }
  const Primitive alike = PrimitiveAccess::make(primitive.name(), primitive.attrs());
  const Tensor result = internal::apply(alike, arguments).at(0);
  const std::shared_ptr<internal::Ir>& ir = TensorAccess::ir(result);
  const std::optional<Tensor> found = PrimitiveAccess::builtin_check_elim(
      result.primitive(),
      internal::tensors_of(ir, ir->producer(TensorAccess::value(result)).inputs));
  if (!found || TensorAccess::value(*found) >= std::ssize(given)) return std::nullopt;
  return given[TensorAccess::value(*found)];
}

void add_prim_attr(const Primitive& primitive, const std::string& name, nb::handle value) {
  std::optional<Attr> attr = to_attr(value);
  if (!attr) {
    throw TypeError(fmt::format(
        "{}: the attribute \"{}\" must be a dtype or a literal, such as a number, a str or a list "
        "of them, not this {}",
        primitive.name(), name, nb::inst_name(value).c_str()));
  }
  primitive.add_prim_attr(name, *std::move(attr));
}

std::optional<Attr> to_number(nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (PyFloat_Check(value.ptr())) return nb::cast<double>(value);
  if (!PyLong_Check(value.ptr())) return std::nullopt;
  if (int64_t number = 0; nb::try_cast(value, number)) return number;
  if (uint64_t number = 0; nb::try_cast(value, number)) return number;
  throw ValueError("an integer must be from -2**63 to 2**64 - 1. Write a larger one as a float");
}

std::optional<Attr> to_numbers(const nb::list& list) {
  std::vector<int64_t> integers;
  std::vector<double> reals;
  for (const nb::handle item : list) {
    const std::optional<Attr> number = to_number(item);
    if (!number || std::holds_alternative<bool>(*number)) return std::nullopt;
    if (const auto* integer = std::get_if<int64_t>(&*number)) integers.push_back(*integer);
    reals.push_back(nb::cast<double>(item));
  }
  return integers.size() == reals.size() ? Attr(integers) : Attr(reals);
}

void bind_strategies(nb::module_& module) {
  nb::class_<Sharding>(module, "Sharding")
      .def(nb::init<std::vector<int64_t>>())
      .def_prop_ro("counts", &Sharding::counts)
      .def_prop_ro("device_matrix", &Sharding::device_matrix)
      .def_prop_ro("axes", &Sharding::axes)
      .def("in_blocks", &Sharding::in_blocks)
      .def("blocks", &Sharding::blocks)
      .def("to_string", &Sharding::to_string);
  nb::class_<Layout>(module, "Layout")
      .def(nb::init<Shape, std::vector<std::string>>())
      .def("sharding", [](const Layout& self, const std::vector<std::vector<std::string>>& dims) {
        std::vector<Layout::Names> names(dims.size(), "None");
        for (size_t d = 0; d < dims.size(); ++d) names[d].names = dims[d];
        return self(names);
      });
}

}  // namespace

std::optional<Attr> to_attr(nb::handle value) {
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  if (nb::isinstance<ElementType>(value)) return nb::cast<ElementType>(value).dtype;
  if (nb::isinstance<nb::list>(value)) return to_numbers(nb::borrow<nb::list>(value));
  return to_number(value);
}

nb::object from_attr(const Attr& attr) {
  return std::visit(
      [](const auto& value) {
        if constexpr (std::is_enum_v<std::decay_t<decltype(value)>>) {
          return nb::cast(ElementType{value});
        } else {
          return nb::cast(value);
        }
      },
      attr);
}

void bind_primitives(nb::module_& module) {
  bind_strategies(module);
  nb::class_<Primitive>(module, "Primitive")
      .def_prop_ro("identity", identity_of)
      .def_prop_ro("name", &Primitive::name)
      .def_prop_ro("instance_name", &Primitive::instance_name)
      .def_prop_ro("in_strategy", [](const Primitive& self) { return self.in_strategy(); })
      .def_prop_ro("out_strategy", [](const Primitive& self) { return self.out_strategy(); })
      .def_prop_ro("stage", &Primitive::stage)
      .def_prop_ro("attrs",
                   [](const Primitive& self) {
                     std::map<std::string, nb::object> attrs;
                     for (const auto& [name, value] : self.attrs()) attrs[name] = from_attr(value);
                     return attrs;
                   })
      .def("shard", &Primitive::shard)
      .def("set_stage", &Primitive::set_stage)
      .def("recompute", &Primitive::recompute)
      .def("set_expansion", &Primitive::set_expansion)
      .def("set_prim_instance_name", &Primitive::set_prim_instance_name)
      .def("init_prim_io_names", &Primitive::init_prim_io_names)
      .def("add_prim_attr", add_prim_attr, nb::arg("name"), nb::arg("value").none())
      .def("del_prim_attr", &Primitive::del_prim_attr)
      .def("update_parameter", &Primitive::update_parameter)
      .def("override_check_elim", override_check_elim)
      .def("builtin_check_elim", builtin_check_elim);
}

}  // namespace shardwright::python
