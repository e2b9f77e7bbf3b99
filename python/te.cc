// Tensor expressions, schedules and reductions.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>

#include "core/expr/te/nodes.h"
#include "kernels/te/function.h"
#include "kernels/te/reduction.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

te::Expr number(nb::handle value) {
  return std::visit(
      []<typename T>(const T& held) -> te::Expr {
        if constexpr (std::is_arithmetic_v<T>) {
          return held;
        } else {
          throw TypeError("an expression takes numbers");
        }
      },
      to_attr(value).value_or(Shape()));
}

void bind_expressions(nb::module_& module) {
  nb::class_<te::Expr>(module, "Expr")
      .def_static("number", number)
      .def_static("call", [](const std::string& name,
                             const te::Exprs& args) { return te::call(name, args); })
      .def_static("select", te::if_then_else)
      .def_static("reduce",
                  [](const std::string& how, const te::Expr& value, const te::Axes& axes) {
                    using Reduce = te::Expr (*)(const te::Expr&, const te::Axes&);
                    return choose<Reduce>("the reduction", how,
                                          {{"sum", te::reduce_sum},
                                           {"max", te::reduce_max},
                                           {"min", te::reduce_min}})(value, axes);
                  })
      .def_static("fold", te::reduce)
      .def_prop_ro("dtype", [](const te::Expr& self) { return ElementType{self.dtype()}; })
      .def("astype",
           [](const te::Expr& self, ElementType type) { return self.astype(type.dtype); });
  nb::class_<te::Axis, te::Expr>(module, "Axis")
      .def_static("reduced",
                  [](int64_t begin, int64_t end, const std::string& name) {
                    return te::reduce_axis({begin, end}, name);
                  })
      .def_prop_ro("name", &te::Axis::name)
      .def_prop_ro("extent", [](const te::Axis& self) { return self.range().end; })
      .def_prop_ro("identity", [](const te::Axis& self) {
        return reinterpret_cast<uintptr_t>(&internal::te::variable_of(self));
      });
  nb::class_<te::Tensor>(module, "TeTensor")
      .def_static("placeholder",
                  [](const Shape& shape, ElementType type, const std::string& name) {
                    return te::placeholder(shape, type.dtype, name);
                  })
      .def_static("compute", te::compute_all)
      .def_prop_ro("name", &te::Tensor::name)
      .def_prop_ro("shape", &te::Tensor::shape)
      .def_prop_ro("dtype", [](const te::Tensor& self) { return ElementType{self.dtype()}; })
      .def_prop_ro("axes", [](const te::Tensor& self) { return self.axes(); })
      .def_prop_ro("reduce_axes", [](const te::Tensor& self) { return self.reduce_axes(); })
      .def_prop_ro("inputs",
                   [](const te::Tensor& self) { return internal::te::op_of(self).inputs; })
      .def_prop_ro(
          "is_placeholder",
          [](const te::Tensor& self) { return internal::te::op_of(self).is_placeholder(); })
      .def("with_boundary",
           [](const te::Tensor& self, const std::string& name) {
             return self.with_boundary(choose<te::Boundary>("the boundary", name,
                                                            {{"zero", te::Boundary::kZero},
                                                             {"clamp", te::Boundary::kClamp},
                                                             {"refuse", te::Boundary::kRefuse}}));
           })
      .def("at",
           [](const te::Tensor& self, const te::Exprs& subscripts) { return self(subscripts); });
}

std::vector<ArrayView> views_of(const std::vector<Borrowed>& arrays) {
  std::vector<ArrayView> views;
  for (const Borrowed& array : arrays) views.push_back(array.view);
  return views;
}

void bind_schedules(nb::module_& module) {
  nb::class_<te::Stage>(module, "Stage")
      .def_prop_ro("tensor", &te::Stage::tensor)
      .def_prop_ro("loops", &te::Stage::loops)
      .def("split", &te::Stage::split)
      .def("split_into", &te::Stage::split_into)
      .def("fuse", &te::Stage::fuse)
      .def("reorder", &te::Stage::reorder)
      .def("tile",
           [](const te::Stage& self, const te::Axis& x, const te::Axis& y, int64_t x_factor,
              int64_t y_factor) {
             const auto loops = self.tile(x, y, x_factor, y_factor);
             return te::Axes(loops.begin(), loops.end());
           })
      .def("compute_at", &te::Stage::compute_at)
      .def("compute_inline", &te::Stage::compute_inline)
      .def("compute_root", &te::Stage::compute_root)
      .def("set_scope", &te::Stage::set_scope)
      .def("bind", &te::Stage::bind)
      .def("unroll", &te::Stage::unroll)
      .def("vectorize", &te::Stage::vectorize)
      .def("parallel", &te::Stage::parallel);
  nb::class_<te::Function>(module, "Function")
      .def_prop_ro("source", &te::Function::source)
      .def("run",
           [](const te::Function& self, const std::vector<Borrowed>& arrays, bool interprets) {
             const std::vector<ArrayView> views = views_of(arrays);
             run_without_gil([&] { interprets ? self.interpret(views) : self(views); });
           });
  nb::class_<te::Lowered>(module, "Lowered")
      .def("to_string", &te::Lowered::to_string)
      .def("build", [](const te::Lowered& self, const std::string& target) {
        return te::build(
            self, choose<DeviceKind>("the target", target,
                                     {{"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}}));
      });
  nb::class_<te::Schedule>(module, "TeSchedule")
      .def(nb::init<const te::Tensors&>())
      .def("stage", &te::Schedule::operator[])
      .def("cache_read", &te::Schedule::cache_read)
      .def("cache_write", &te::Schedule::cache_write)
      .def("rfactor", &te::Schedule::rfactor)
      .def("lower", te::lower);
}

void bind_reductions(nb::module_& module) {
  using Text = std::optional<std::string>;
  using Parts = std::array<Text, 4>;
  nb::class_<ReduceOptions>(module, "ReduceOptions")
      .def("__init__", [](ReduceOptions* self, std::optional<Shape> axes,
                          std::optional<ElementType> type, bool keepdims, Parameters parameters) {
        new (self) ReduceOptions{std::move(axes), type ? std::optional(type->dtype) : std::nullopt,
                                 keepdims, std::move(parameters)};
      });
  nb::class_<ReductionFunc>(module, "ReductionFunc")
      .def("__init__",
           [](ReductionFunc* self, const std::string& name,
              const std::vector<std::pair<std::string, Parts>>& given, const Parts& routine,
              const Text& identity, const std::string& preamble, const Parameters& parameters) {
             const auto routine_of = [](const Parts& parts) {
               return Routine{parts[0], parts[1], parts[2], parts[3]};
             };
             std::vector<Signature> signatures;
             for (const auto& [types, parts] : given)
               signatures.emplace_back(types, routine_of(parts));
             new (self) ReductionFunc(name, signatures, routine_of(routine), identity, preamble,
                                      parameters);
           })
      .def_static("named", [](const std::string& name) { return reduction_named(name); })
      .def("primitive", &ReductionFunc::primitive)
      .def("result_of",
           [](const ReductionFunc& self, const Borrowed& x, const ReduceOptions& options) {
             const auto [dtype, shape] = self.result_of(x.view.dtype, x.view.shape, options);
             return std::pair(ElementType{dtype}, shape);
           })
      .def("run",
           [](const ReductionFunc& self, const Borrowed& x, const ReduceOptions& options,
              const Borrowed& out) { run_without_gil([&] { self(x.view, options, out.view); }); });
}

}  // namespace

void bind_te(nb::module_& module) {
  bind_expressions(module);
  bind_schedules(module);
  bind_reductions(module);
}

}  // namespace shardwright::python
