// Converts between a Value and a plain tree: built-in types, with this module's own at the leaves.
#include "client/python/native/values.h"

#include <unordered_map>

#include "client/python/native/views.h"

namespace tensorbus::python {
namespace {

struct PyComposite {
  nb::str tag;
  nb::dict fields;
};

void find_private_views(nb::handle node, std::vector<PrivateView*>& views) {
  if (nb::isinstance<PrivateView>(node)) {
    views.push_back(nb::inst_ptr<PrivateView>(node));
  } else if (nb::isinstance<PyComposite>(node)) {
    find_private_views(nb::inst_ptr<PyComposite>(node)->fields, views);
  } else if (nb::isinstance<nb::dict>(node)) {
    for (const auto [key, item] : nb::borrow<nb::dict>(node)) find_private_views(item, views);
  } else if (nb::isinstance<nb::list>(node) || nb::isinstance<nb::tuple>(node)) {
    for (const nb::handle item : node) find_private_views(item, views);
  }
}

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

class TreeMaker {
 public:
  nb::object make(const Value& value) {
    switch (value.kind()) {
      case Value::Kind::none:
        break;
      case Value::Kind::boolean:
        return nb::bool_(value.boolean());
      case Value::Kind::integer:
        return make_leaf(value.integer());
      case Value::Kind::real:
        return nb::float_(value.real());
      case Value::Kind::string:
        return make_leaf(value.string());
      case Value::Kind::bytes:
        return nb::bytes(value.bytes().data(), value.bytes().size());
      case Value::Kind::tensor:
        return make_leaf(value.tensor());
      case Value::Kind::storage:
        return nb::cast(Storage(value.storage()));
      case Value::Kind::list:
        return make_list(value.list());
      case Value::Kind::tuple:
        return nb::tuple(make_list(value.tuple().items));
      case Value::Kind::dict:
        return make_dict(value.dict());
      case Value::Kind::composite:
        return nb::cast(PyComposite{make_leaf(value.composite().tag), make_dict(value.composite().fields)});
    }
    return nb::none();
  }

 private:
  static nb::int_ make_leaf(std::int64_t number) { return nb::int_(number); }
  static nb::str make_leaf(const std::string& text) { return nb::str(text.data(), text.size()); }

  nb::object make_leaf(const Tensor& tensor) {
    nb::object& made = tensors_[tensor.identity()];
    if (made.is_valid()) return made;
    // If this object is sent on, it must arrive as a tensorbus.Tensor.
    TensorFlags flags = tensor.flags();
    const Framework sent_as = std::exchange(flags.framework, Framework::none);
    made = nb::cast(PyTensor{tensor.with_flags(flags), sent_as});
    return made;
  }

  nb::list make_list(const List& items) {
    nb::list list;
    for (const Value& item : items) list.append(make(item));
    return list;
  }

  nb::dict make_dict(const Dict& items) {
    nb::dict dict;
    for (const auto& [key, item] : items) {
      dict[std::visit([](const auto& leaf) -> nb::object { return make_leaf(leaf); }, key.value)] =
          make(item);
    }
    return dict;
  }

  std::unordered_map<const void*, nb::object> tensors_;
};

}  // namespace

void bind_values(nb::module_& module) {
  nb::class_<PyComposite>(module, "Composite")
      .def(nb::init<nb::str, nb::dict>())
      .def_ro("tag", &PyComposite::tag)
      .def_ro("fields", &PyComposite::fields);
  nb::class_<PyValue>(module, "Value").def("tree", [](const PyValue& self) {
    return TreeMaker().make(self.value);
  });
  module.def(
      "value_of",
      [](const nb::object& tree) {
        std::vector<PrivateView*> views;
        find_private_views(tree, views);
        wrap_together(views);
        return PyValue{to_value(tree), tree, !views.empty()};
      },
      nb::arg().none());
}

}  // namespace tensorbus::python
