// Turns what a caller sends into a Value. It walks the built-in types, and asks Python about any other.
#include <set>
#include <unordered_map>

#include <tensorbus/error.h>

#include "client/python/native/gil.h"
#include "client/python/native/values.h"
#include "client/python/native/views.h"

namespace tensorbus::python {
namespace {

struct PyComposite {
  nb::str tag;
  nb::dict fields;
};

bool is(nb::handle object, PyTypeObject& type) { return Py_IS_TYPE(object.ptr(), &type); }

// Makes a copy that has only built-in types and this module's. Private views become tensors afterwards,
// once it is known which of them share memory.
class Simplifier {
 public:
  Simplifier(nb::handle bus, nb::handle converter_for, nb::handle convert_key, bool is_snapshot,
             nb::list keys)
      : bus_(bus),
        converter_for_(converter_for),
        convert_key_(convert_key),
        is_snapshot_(is_snapshot),
        path_(std::move(keys)) {}

  nb::object simplify(nb::handle node) {
    if (is(node, PyDict_Type)) return simplify_dict(node);
    if (is(node, PyList_Type)) return simplify_items(node);
    if (is(node, PyTuple_Type)) return nb::tuple(simplify_items(node));
    if (is(node, PyLong_Type)) return checked_integer(node);
    if (node.is_none() || is(node, PyBool_Type) || is(node, PyFloat_Type) || is(node, PyUnicode_Type) ||
        is(node, PyBytes_Type)) {
      return nb::borrow(node);
    }
    if (nb::isinstance<PyTensor>(node)) {
      const Tensor& tensor = nb::inst_ptr<PyTensor>(node)->tensor;
      note_device(tensor.storage().device(), tensor.flags().framework);
      return nb::borrow(node);
    }
    if (nb::isinstance<Storage>(node)) {
      note_device(nb::inst_ptr<Storage>(node)->device(), Framework::none);
      return nb::borrow(node);
    }
    if (const auto found = converted_.find(node.ptr()); found != converted_.end())
      return found->second.result;
    nb::object result = simplify_converted(call(call(converter_for_, node.type()), node, bus_));
    converted_.emplace(node.ptr(), Conversion{nb::borrow(node), result});
    return result;
  }

  std::vector<PrivateView*>& private_views() { return private_views_; }
  [[nodiscard]] std::vector<int> gpus() const { return {gpus_.begin(), gpus_.end()}; }
  [[nodiscard]] Stream stream() const { return stream_; }

 private:
  // A tensor that is sent twice is one leaf. Keeping the original keeps its address unique.
  struct Conversion {
    nb::object original;
    nb::object result;
  };

  // A DLPack producer orders its writes before the default stream.
  void note_device(Device device, Framework framework) {
    if (device.kind() != StorageKind::cuda) return;
    gpus_.insert(device.index());
    if (framework != Framework::torch) stream_ = Stream();
  }

  static nb::object checked_integer(nb::handle number) {
    std::int64_t unused = 0;
    if (!nb::try_cast(number, unused))
      throw Error(ErrorCode::invalid_argument, "it does not fit a signed 64-bit integer");
    return nb::borrow(number);
  }

  nb::object simplify_converted(nb::object node) {
    if (is_snapshot_ && nb::isinstance<PyTensor>(node)) {
      if (const auto as_seen = nb::cast<const PyTensor&>(node).as_seen)
        node = nb::cast(PrivateView(*as_seen));
    }
    if (nb::isinstance<PrivateView>(node)) {
      const PrivateView& view = *private_views_.emplace_back(nb::inst_ptr<PrivateView>(node));
      note_device(view.device, view.flags.framework);
      return node;
    }
    if (!nb::isinstance<PyComposite>(node)) return simplify(node);
    const auto& composite = nb::cast<const PyComposite&>(node);
    return nb::cast(PyComposite{composite.tag, simplify_dict(composite.fields)});
  }

  nb::object simplify_at(nb::handle key, nb::handle item) {
    constexpr std::size_t most_depth = 128;
    path_.enter(key);
    if (path_.depth() > most_depth)
      throw Error(ErrorCode::invalid_argument, "it is nested more than 128 deep, or contains itself");
    nb::object simple = simplify(item);
    path_.leave();
    return simple;
  }

  // A converter may let another thread change a container, so these two walk snapshots.
  nb::list simplify_items(nb::handle items) {
    nb::list simple;
    for (const nb::handle item : nb::tuple(items)) simple.append(simplify_at(nb::int_(simple.size()), item));
    return simple;
  }

  nb::dict simplify_dict(nb::handle items) {
    const auto snapshot = nb::steal<nb::dict>(PyDict_Copy(items.ptr()));
    if (!snapshot.is_valid()) throw nb::python_error();
    nb::dict simple;
    for (const auto [key, item] : snapshot) {
      const nb::object plain_key =
          is(key, PyUnicode_Type) || is(key, PyLong_Type) ? nb::borrow(key) : call(convert_key_, key);
      simple[is(plain_key, PyLong_Type) ? checked_integer(plain_key) : plain_key] = simplify_at(key, item);
    }
    return simple;
  }

  nb::handle bus_;
  nb::handle converter_for_;
  nb::handle convert_key_;
  bool is_snapshot_;
  Path path_;
  std::unordered_map<PyObject*, Conversion> converted_;
  std::vector<PrivateView*> private_views_;
  std::set<int> gpus_;
  Stream stream_ = Stream::none();
};

// Lone surrogates pass, so that the client refuses them, with their path.
std::string to_text(nb::handle text) {
  const auto bytes = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
  if (!bytes.is_valid()) throw nb::python_error();
  return {bytes.c_str(), bytes.size()};
}

Value to_value(nb::handle node);

List to_list(nb::handle items) {
  List list;
  list.reserve(nb::len(items));
  for (const nb::handle item : items) list.push_back(to_value(item));
  return list;
}

Dict to_dict(const nb::dict& items) {
  Dict dict;
  for (const auto [key, item] : items) {
    dict.set(nb::isinstance<nb::str>(key) ? Key(to_text(key)) : Key(nb::cast<std::int64_t>(key)),
             to_value(item));
  }
  return dict;
}

Value to_value(nb::handle node) {
  if (node.is_none()) return {};
  if (nb::isinstance<nb::bool_>(node)) return nb::cast<bool>(node);
  if (nb::isinstance<nb::int_>(node)) return nb::cast<std::int64_t>(node);
  if (nb::isinstance<nb::str>(node)) return to_text(node);
  if (nb::isinstance<nb::list>(node)) return to_list(node);
  if (nb::isinstance<nb::tuple>(node)) return Tuple{to_list(node)};
  if (nb::isinstance<nb::dict>(node)) return to_dict(nb::borrow<nb::dict>(node));
  if (nb::isinstance<PyTensor>(node)) return nb::cast<const PyTensor&>(node).tensor;
  if (nb::isinstance<PrivateView>(node)) return nb::cast<const PrivateView&>(node).tensor.value();
  if (nb::isinstance<Storage>(node)) return nb::cast<Storage>(node);
  if (nb::isinstance<nb::float_>(node)) return nb::cast<double>(node);
  if (nb::isinstance<nb::bytes>(node)) {
    const auto bytes = nb::borrow<nb::bytes>(node);
    const auto* first = static_cast<const std::byte*>(bytes.data());
    return Bytes(first, first + bytes.size());
  }
  const auto& composite = nb::cast<const PyComposite&>(node);
  return Composite{to_text(composite.tag), to_dict(composite.fields)};
}

PyValue encode(nb::handle value, nb::handle bus, nb::handle converter_for, nb::handle convert_key,
               bool is_snapshot, nb::list keys) {
  Simplifier simplifier(bus, converter_for, convert_key, is_snapshot, std::move(keys));
  const nb::object tree = simplifier.simplify(value);
  wrap_together(simplifier.private_views());
  return {to_value(tree), tree, !simplifier.private_views().empty(), simplifier.gpus(), simplifier.stream()};
}

}  // namespace

void bind_encoding(nb::module_& module) {
  nb::class_<PyComposite>(module, "Composite").def(nb::init<nb::str, nb::dict>());
  module.def("encode", encode, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace tensorbus::python
