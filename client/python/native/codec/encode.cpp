// Turns what a caller sends into a Value. It walks the built-in types, and asks Python about any other.
#include <set>
#include <unordered_map>

#include <nanobind/stl/optional.h>
#include <tensorbus/error.h>

#include "client/python/native/codec/readonly_views.h"
#include "client/python/native/codec/value_size.h"
#include "client/python/native/codec/values.h"
#include "client/python/native/codec/views.h"
#include "client/python/native/support/gil.h"

namespace tensorbus::python {
namespace {

struct PyComposite {
  nb::str tag;
  nb::dict fields;
};

bool is(nb::handle object, PyTypeObject& type) { return Py_IS_TYPE(object.ptr(), &type); }

// Lone surrogates pass, so that the client refuses them, with their path.
nb::bytes to_utf8(nb::handle text) {
  auto bytes = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
  if (!bytes.is_valid()) throw nb::python_error();
  return bytes;
}

std::size_t utf8_size(nb::handle text) {
  return PyUnicode_IS_ASCII(text.ptr()) ? static_cast<std::size_t>(PyUnicode_GET_LENGTH(text.ptr()))
                                        : to_utf8(text).size();
}

// Makes a copy that has only built-in types and this module's. Private views become tensors afterwards,
// once it is known which of them share memory.
class Simplifier {
 public:
  Simplifier(nb::handle bus, nb::handle converter_for, nb::handle convert_key, nb::list keys)
      : bus_(bus), converter_for_(converter_for), convert_key_(convert_key), path_(std::move(keys)) {}

  nb::object simplify(nb::handle node) {
    if (count_if_scalar(node)) return nb::borrow(node);
    if (const auto found = known_.find(node.ptr()); found != known_.end()) {
      reach_depth(path_.depth() + found->second.height);
      size_.add(found->second.size);
      return found->second.result;
    }
    const ValueSize before = size_;
    const std::size_t deepest_before = std::exchange(deepest_, path_.depth());
    const bool is_container = is(node, PyDict_Type) || is(node, PyList_Type) || is(node, PyTuple_Type);
    nb::object result = is_container ? simplify_container(node) : simplify_other(node);
    // A small container is walked again in less time than it takes to remember it.
    constexpr std::size_t fewest_items_remembered = 32;
    if (const ValueSize own = size_.since(before); !is_container || own.items >= fewest_items_remembered)
      known_.emplace(node.ptr(), Known{nb::borrow(node), result, own, deepest_ - path_.depth()});
    deepest_ = std::max(deepest_, deepest_before);
    return result;
  }

  std::vector<PrivateView*>& private_views() { return private_views_; }
  [[nodiscard]] const std::vector<PyTensor*>& readonly_views() const { return readonly_views_; }
  [[nodiscard]] std::vector<int> gpus() const { return {gpus_.begin(), gpus_.end()}; }
  [[nodiscard]] Stream stream() const { return stream_; }

 private:
  // An object that has been walked. So a tensor that is sent twice is one leaf, and a list that is in a value
  // a billion times is counted without a billion walks. Keeping the original keeps its address unique.
  struct Known {
    nb::object original;
    nb::object result;
    ValueSize size;
    std::size_t height;
  };

  // A DLPack producer orders its writes before the default stream.
  void note_device(Device device, Framework framework) {
    if (device.kind() != StorageKind::cuda) return;
    gpus_.insert(device.index());
    if (framework != Framework::torch) stream_ = Stream();
  }

  static void check_integer(nb::handle number) {
    std::int64_t unused = 0;
    if (!nb::try_cast(number, unused))
      throw Error(ErrorCode::invalid_argument, "it does not fit a signed 64-bit integer");
  }

  bool count_if_scalar(nb::handle node) {
    if (is(node, PyUnicode_Type)) {
      size_.add({1, utf8_size(node)});
    } else if (is(node, PyBytes_Type)) {
      size_.add({1, nb::borrow<nb::bytes>(node).size()});
    } else if (is(node, PyLong_Type) || node.is_none() || is(node, PyBool_Type) || is(node, PyFloat_Type)) {
      if (is(node, PyLong_Type)) check_integer(node);
      size_.add({1, 0});
    } else {
      return false;
    }
    return true;
  }

  nb::object simplify_container(nb::handle node) {
    if (is(node, PyDict_Type)) return simplify_dict(node);
    return is(node, PyList_Type) ? nb::object(simplify_items(node)) : nb::tuple(simplify_items(node));
  }

  nb::object simplify_other(nb::handle node) {
    if (nb::isinstance<PyTensor>(node)) {
      const PyTensor& leaf = *nb::inst_ptr<PyTensor>(node);
      // A readonly view may get other flags, and the caller's object must stay as it is.
      return add_leaf(PrivatePages::can_map(leaf.tensor.storage()) ? nb::cast(PyTensor(leaf))
                                                                   : nb::borrow(node));
    }
    if (nb::isinstance<Storage>(node)) return add_leaf(nb::borrow(node));
    const nb::object converted = call(call(converter_for_, node.type()), node, bus_);
    if (nb::isinstance<PyTensor>(converted) || nb::isinstance<PrivateView>(converted))
      return add_leaf(converted);
    if (!nb::isinstance<PyComposite>(converted)) return simplify(converted);
    const auto& composite = nb::cast<const PyComposite&>(converted);
    size_.add({0, utf8_size(composite.tag)});
    return nb::cast(PyComposite{composite.tag, simplify_dict(composite.fields)});
  }

  nb::object add_leaf(nb::object node) {
    size_.add({1, 0});
    if (nb::isinstance<PyTensor>(node)) {
      PyTensor& leaf = *nb::inst_ptr<PyTensor>(node);
      note_device(leaf.tensor.storage().device(), leaf.tensor.flags().framework);
      if (PrivatePages::can_map(leaf.tensor.storage())) readonly_views_.push_back(&leaf);
    } else if (nb::isinstance<PrivateView>(node)) {
      const PrivateView& view = *private_views_.emplace_back(nb::inst_ptr<PrivateView>(node));
      note_device(view.device, view.flags.framework);
    } else {
      note_device(nb::inst_ptr<Storage>(node)->device(), Framework::none);
    }
    return node;
  }

  void reach_depth(std::size_t depth) {
    check_depth(depth);
    deepest_ = std::max(deepest_, depth);
  }

  nb::object simplify_at(nb::handle key, nb::handle item) {
    path_.enter(key);
    reach_depth(path_.depth());
    nb::object simple = simplify(item);
    path_.leave();
    return simple;
  }

  // A converter may let another thread change a container, so these two walk snapshots.
  nb::list simplify_items(nb::handle items) {
    size_.add({1, 0});
    size_.check_room_for(nb::len(items));
    nb::list simple;
    for (const nb::handle item : nb::tuple(items)) simple.append(simplify_at(nb::int_(simple.size()), item));
    return simple;
  }

  nb::dict simplify_dict(nb::handle items) {
    size_.add({1, 0});
    size_.check_room_for(2 * nb::len(items));
    const auto snapshot = nb::steal<nb::dict>(PyDict_Copy(items.ptr()));
    if (!snapshot.is_valid()) throw nb::python_error();
    nb::dict simple;
    for (const auto [key, item] : snapshot) {
      const nb::object plain_key =
          is(key, PyUnicode_Type) || is(key, PyLong_Type) ? nb::borrow(key) : call(convert_key_, key);
      count_if_scalar(plain_key);
      simple[plain_key] = simplify_at(key, item);
    }
    return simple;
  }

  nb::handle bus_;
  nb::handle converter_for_;
  nb::handle convert_key_;
  Path path_;
  ValueSize size_;
  std::size_t deepest_ = 0;  // Within the object that is being walked.
  std::unordered_map<PyObject*, Known> known_;
  std::vector<PrivateView*> private_views_;
  std::vector<PyTensor*> readonly_views_;
  std::set<int> gpus_;
  Stream stream_ = Stream::none();
};

std::string to_text(nb::handle text) {
  const nb::bytes bytes = to_utf8(text);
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
               std::optional<bool> copy, nb::list keys) {
  Simplifier simplifier(bus, converter_for, convert_key, std::move(keys));
  const nb::object tree = simplifier.simplify(value);
  const std::vector<PyTensor*> copied =
      choose_views_to_copy(simplifier.readonly_views(), nb::cast<const Bus&>(bus), copy);
  for (const PyTensor* view : copied) simplifier.private_views().push_back(view->as_seen.get());
  wrap_together(simplifier.private_views());
  for (PyTensor* view : copied) view->tensor = view->as_seen->tensor.value();
  return {to_value(tree), tree, !simplifier.private_views().empty(), simplifier.gpus(), simplifier.stream()};
}

}  // namespace

void bind_encoding(nb::module_& module) {
  nb::class_<PyComposite>(module, "Composite").def(nb::init<nb::str, nb::dict>());
  module.def("encode", encode, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
}

}  // namespace tensorbus::python
