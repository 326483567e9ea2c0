#include <cstring>

#include <tensorbus/error.h>

#include "client/python/native/support/bindings.h"

namespace tensorbus::python {
namespace {

const char* class_name(const Error& failure) {
  if (dynamic_cast<const LateRefusal*>(&failure) != nullptr) return "LateRefusal";
  switch (failure.code()) {
    case ErrorCode::invalid_argument:
      return "InvalidArgument";
    case ErrorCode::not_found:
      return "NotFound";
    case ErrorCode::timeout:
      return "Timeout";
    case ErrorCode::out_of_memory:
      return "OutOfMemory";
    case ErrorCode::broker_lost:
      return "BrokerLost";
    case ErrorCode::permission_denied:
      return "PermissionDenied";
    case ErrorCode::closed:
      return "Closed";
    case ErrorCode::unavailable:
      return "Unavailable";
    case ErrorCode::owner_gone:
      return "OwnerGone";
    case ErrorCode::worker_lost:
      return "WorkerLost";
    case ErrorCode::remote_error:
      return "RemoteError";
    case ErrorCode::would_block:
      return "WouldBlock";
    case ErrorCode::interrupted:
      break;
  }
  return "Error";
}

void translate(const std::exception_ptr& thrown, void* classes) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& failure) {
    if (failure.code() == ErrorCode::interrupted && PyErr_Occurred() != nullptr) return;
    const char* text = failure.what();
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "backslashreplace"));
    PyErr_SetObject(nb::getattr(static_cast<PyObject*>(classes), class_name(failure)).ptr(), message.ptr());
  }
}

}  // namespace

void bind_errors() {
  nb::register_exception_translator(translate, nb::module_::import_("tensorbus._errors").release().ptr());
}

}  // namespace tensorbus::python
