// The Python class. It inherits its methods from torch's binding of c10d::Backend.
#include <pybind11/pybind11.h>

#include "backend/backend.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

PYBIND11_MODULE(dccl_backend, module) {
  namespace py = pybind11;
  using demo::ProcessGroupDCCL;
  py::class_<ProcessGroupDCCL, c10d::Backend, c10::intrusive_ptr<ProcessGroupDCCL>>(module, "ProcessGroupDCCL")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, int device) {
             py::gil_scoped_release while_connecting;
             return c10::make_intrusive<ProcessGroupDCCL>(store, rank, size, device);
           }),
           py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("device"))
      // torch binds this for its own backends only.
      .def("get_error", &ProcessGroupDCCL::getError);
}
