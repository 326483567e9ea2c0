// Turns a Value into what a receiver gets. It makes the built-in types, and asks Python for any other.
#include <map>
#include <unordered_map>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/codec/lone_arrays.h"
#include "client/python/native/codec/values.h"
#include "client/python/native/support/gil.h"
#include "client/python/native/value/tensors.h"

namespace tensorbus::python {
namespace {

struct Makers {
  nb::handle numpy;
  nb::handle torch;
  nb::handle composite;
};

class Decoder {
 public:
  Decoder(std::optional<Framework> framework, Makers makers, nb::list keys)
      : framework_(framework), makers_(makers), path_(std::move(keys)) {}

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
        return call(makers_.composite, make_leaf(value.composite().tag), make_dict(value.composite().fields));
    }
    return nb::none();
  }

 private:
  static nb::int_ make_leaf(std::int64_t number) { return nb::int_(number); }
  static nb::str make_leaf(const std::string& text) { return nb::str(text.data(), text.size()); }

  nb::object make_leaf(const Tensor& tensor) {
    nb::object& made = tensors_[tensor.identity()];
    if (made.is_valid()) return made;
    TensorFlags flags = tensor.flags();
    const Framework sent_as = std::exchange(flags.framework, Framework::none);
    PyTensor leaf{.tensor = tensor, .page_set = page_set_for(tensor)};
    switch (framework_.value_or(sent_as)) {
      case Framework::numpy:
        return made = call(makers_.numpy, nb::cast(std::move(leaf)));
      case Framework::torch:
        return made = call(makers_.torch, nb::cast(std::move(leaf)));
      default:
        // If this object is sent on, it must arrive as a tensorbus.Tensor.
        leaf.tensor = tensor.with_flags(flags);
        return made = nb::cast(std::move(leaf));
    }
  }

  std::shared_ptr<PageSet> page_set_for(const Tensor& tensor) {
    if (!PrivatePages::can_map(tensor.storage())) return nullptr;
    std::shared_ptr<PageSet>& page_set = page_sets_[tensor.storage()][tensor.flags().private_pages];
    if (!page_set) page_set = std::make_shared<PageSet>();
    return page_set;
  }

  nb::object make_at(nb::handle key, const Value& item) {
    path_.enter(key);
    nb::object made = make(item);
    path_.leave();
    return made;
  }

  nb::list make_list(const List& items) {
    nb::list list;
    for (const Value& item : items) list.append(make_at(nb::int_(list.size()), item));
    return list;
  }

  nb::dict make_dict(const Dict& items) {
    nb::dict dict;
    for (const auto& [key, item] : items) {
      const nb::object name =
          std::visit([](const auto& leaf) -> nb::object { return make_leaf(leaf); }, key.value);
      dict[name] = make_at(name, item);
    }
    return dict;
  }

  std::optional<Framework> framework_;
  Makers makers_;
  Path path_;
  std::unordered_map<const void*, nb::object> tensors_;
  std::unordered_map<Storage, std::map<std::uint32_t, std::shared_ptr<PageSet>>> page_sets_;
};

nb::object decode(const PyValue& self, std::optional<Framework> framework, nb::handle to_numpy,
                  nb::handle to_torch, nb::handle assemble, nb::list keys) {
  return Decoder(framework, {to_numpy, to_torch, assemble}, std::move(keys)).make(self.value);
}

void pin_items(const PyValue& self, Device device) {
  for (const Value& item : self.value.list()) {
    if (item.kind() == Value::Kind::tensor) item.tensor().storage().pin(device);
  }
}

}  // namespace

void bind_decoding(nb::module_& module) {
  nb::class_<PyValue>(module, "Value")
      .def_ro("gpus", &PyValue::gpus)
      .def("lone_array",
           [](const PyValue& self) {
             return self.value.kind() == Value::Kind::tensor ? lone_array_of(self.value.tensor())
                                                             : nb::none();
           })
      .def("pin_items", pin_items, ReleasesGil())
      .def("decode", decode, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace tensorbus::python
