// The Python module. It is the only unit that is compiled, since PyTorch's headers take most of the time.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include "backend.hpp"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace weft_torch {
namespace {

namespace py = pybind11;

py::object to_python(const Error& error) {
  auto errors = py::module_::import("weft_torch._errors");
  auto text = py::bytes(error.msg()).attr("decode")("utf-8", "replace");
  if (error.code == WEFT_ERR_MISMATCH) return errors.attr("MismatchError")(text);
  if (error.code != WEFT_ERR_RANK) return errors.attr("WeftError")(text);
  py::object raised = errors.attr("RankError")(text);
  raised.attr("rank") = error.rank;
  return raised;
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    py::object raised = to_python(error);
    PyErr_SetObject(py::type::of(raised).ptr(), raised.ptr());
  }
}

// Returns the Error that a function throws, or None.
template <typename Function>
py::object error_of(Function function) {
  try {
    function();
  } catch (const Error& error) {
    return to_python(error);
  }
  return py::none();
}

// Whether the main thread has run Python code since Ctrl-C was pressed.
std::atomic<bool> main_thread_ran = false;

void watch_main_thread() {
  main_thread_ran = false;
  Py_AddPendingCall([](void*) { return main_thread_ran = true, 0; }, nullptr);
}

void interrupt(double pressed) {
  if (main_thread_ran) return;
  for (const auto& comm : Comm::all()) comm->interrupt(pressed);
}

py::list close_all() {
  py::list errors;
  for (const auto& comm : Comm::all()) {
    if (py::object error = error_of([&] { comm->close(0); }); !error.is_none()) errors.append(error);
  }
  return errors;
}

// PyTorch 2.11 copies a back end's options to split it.
struct Options : c10d::Backend::Options {
  using c10d::Backend::Options::Options;
};

}  // namespace
}  // namespace weft_torch

PYBIND11_MODULE(_C, module) {
  using namespace weft_torch;
  using Milliseconds = Backend::Milliseconds;
  const auto without_gil = py::call_guard<py::gil_scoped_release>();

  py::register_exception_translator(translate);
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();

  module.def("load_library", load_library);
  module.def("allow_blocking", [](bool allowed) { may_block = allowed; });
  module.def("watch_main_thread", watch_main_thread);
  module.def("interrupt", interrupt, without_gil);
  module.def("close_all", close_all);
  module.def("join", [](c10d::Store* store, const std::string& address, int rank, int size, Milliseconds timeout, bool newcomer) {
    auto shared = store ? c10::intrusive_ptr<c10d::Store>::reclaim_copy(store) : nullptr;
    return c10::make_intrusive<Backend>(join(shared, address, rank, size, Seconds(timeout).count(), newcomer), timeout);
  });

  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
      .def("__deepcopy__", [](const Options& options, const py::dict&) { return c10::make_intrusive<Options>("weft", options.timeout); });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", [](Backend& self) { return c10::make_intrusive<Options>("weft", self.getBackendOptions()->timeout); })
      .def("perform_nocolor_split", [](Backend&, const py::object&) {})  // only the members make a subgroup
      .def("set_group_name", &Backend::setGroupUid)
      .def("cancel_coalescing", &Backend::cancel_coalescing)
      .def("_batch_cpu_messages", [](Backend& self) { self.batched_device = at::kCPU; })
      .def("subgroup", &Backend::subgroup)
      .def("survivors", &Backend::survivors)
      .def("grow", &Backend::grow)
      .def("waiting", [](Backend& self) { return check(lib.waiting(self.comm().handle)); })
      .def("member_id",
           [](Backend& self, int rank) {
             weft_member_info member;
             check(lib.member(self.comm().handle, rank, &member));
             return member.id;
           })
      .def("failure", [](Backend& self) {
        return error_of([&] {
          if (auto error = self.comm().failure()) std::rethrow_exception(error);
        });
      });
}
