#include "client/src/codec/survey.h"

#include <algorithm>
#include <unordered_set>

#include "base/errors.h"
#include "base/text.h"
#include "proto/limits.h"

namespace tensorbus::detail {
namespace {

class Surveyor {
 public:
  explicit Surveyor(const std::function<void(const StorageState&)>& check) : check_(check) {}

  Survey run(const Value& value) {
    try {
      visit(value);
    } catch (const Error& fault) {
      throw base::invalid("cannot send value{}: {}", describe_path(), fault.what());
    }
    for (StorageUse& use : survey_.uses)
      use.extent.begin = proto::round_down(use.extent.begin, use.widest_item);
    return std::move(survey_);
  }

 private:
  // A dict's key, or a list's index.
  struct Step {
    const Key* key;
    std::size_t index;
  };

  void visit(const Value& value) {
    count_node();
    if (path_.size() > max_value_depth)
      throw base::invalid("it is nested more than {} deep", max_value_depth);
    switch (value.kind()) {
      case Value::Kind::string:
        return visit_text(value.string());
      case Value::Kind::bytes:
        return count_bytes(value.bytes().size());
      case Value::Kind::tensor:
        return visit_tensor(value.tensor());
      case Value::Kind::storage:
        return cover(use_of(value.storage()), {0, value.storage().size_bytes()}, 1);
      case Value::Kind::list:
        return visit_items(value.list());
      case Value::Kind::tuple:
        return visit_items(value.tuple().items);
      case Value::Kind::dict:
        return visit_items(value.dict());
      case Value::Kind::composite:
        visit_text(value.composite().tag);
        return visit_items(value.composite().fields);
      default:
        return;
    }
  }

  void visit_items(const List& items) {
    for (std::size_t index = 0; index < items.size(); ++index) {
      path_.push_back({nullptr, index});
      visit(items[index]);
      path_.pop_back();
    }
  }

  void visit_items(const Dict& items) {
    for (const auto& [key, item] : items) {
      path_.push_back({&key, 0});
      count_node();
      if (const auto* text = std::get_if<std::string>(&key.value)) visit_text(*text);
      visit(item);
      path_.pop_back();
    }
  }

  void visit_text(const std::string& text) {
    count_bytes(text.size());
    if (!base::is_utf8(text)) throw base::invalid("its text is not UTF-8. Send it as bytes.");
  }

  void count_node() {
    if (++nodes_ > max_value_items)
      throw base::invalid("a value may have {} items and keys", max_value_items);
  }

  void count_bytes(std::size_t bytes) {
    inline_bytes_ += bytes;
    if (inline_bytes_ > max_value_bytes) {
      throw base::invalid("a value's strings and bytes may take {}. Send more as a tensor.",
                          base::describe_bytes(max_value_bytes));
    }
  }

  void visit_tensor(const Tensor& tensor) {
    StorageUse& use = use_of(tensor.storage());
    cover(use, Access::layout(tensor).extent(), item_size(tensor.dtype()));
    if (use.first_tensor == nullptr) {
      use.first_tensor = tensor.identity();
    } else if (use.first_tensor == tensor.identity() || !later_tensors_.insert(tensor.identity()).second) {
      survey_.labels.try_emplace(tensor.identity(), survey_.labels.size() + 1);
    }
  }

  StorageUse& use_of(const Storage& storage) {
    constexpr std::size_t most_searched = 8;
    StorageState* state = Access::state(storage).get();
    std::vector<StorageUse>& uses = survey_.uses;
    if (const std::uint32_t index = survey_.index_of(state); index < uses.size()) return uses[index];
    check_(*state);
    uses.push_back({state});
    for (std::size_t next = survey_.indexes.size(); uses.size() > most_searched && next < uses.size();
         ++next) {
      survey_.indexes.emplace(uses[next].storage, next);
    }
    return uses.back();
  }

  static void cover(StorageUse& use, proto::Extent extent, std::uint64_t item_bytes) {
    use.widest_item = std::max(use.widest_item, item_bytes);
    if (extent.bytes() == 0) return;
    use.extent = use.extent.bytes() == 0 ? extent
                                         : proto::Extent{std::min(use.extent.begin, extent.begin),
                                                         std::max(use.extent.end, extent.end)};
  }

  [[nodiscard]] std::string describe_path() const {
    constexpr std::size_t most_steps = 8;
    constexpr std::size_t most_key_bytes = 100;
    std::string text;
    for (const Step& step : std::span(path_).first(std::min(path_.size(), most_steps))) {
      if (step.key == nullptr) {
        text += fmt::format("[{}]", step.index);
      } else if (const auto* name = std::get_if<std::string>(&step.key->value)) {
        text += fmt::format("[{}]", base::quote(name->substr(0, most_key_bytes)));
      } else {
        text += fmt::format("[{}]", std::get<std::int64_t>(step.key->value));
      }
    }
    return path_.size() > most_steps ? text + "..." : text;
  }

  const std::function<void(const StorageState&)>& check_;
  Survey survey_;
  std::unordered_set<const void*> later_tensors_;  // All but the first of each storage.
  std::vector<Step> path_;
  std::size_t nodes_ = 0;
  std::size_t inline_bytes_ = 0;
};

}  // namespace

std::uint32_t Survey::index_of(const StorageState* storage) const {
  if (indexes.empty()) {
    return static_cast<std::uint32_t>(std::ranges::find(uses, storage, &StorageUse::storage) - uses.begin());
  }
  const auto found = indexes.find(storage);
  return found == indexes.end() ? static_cast<std::uint32_t>(uses.size()) : found->second;
}

Survey survey(const Value& value, const std::function<void(const StorageState&)>& check) {
  return Surveyor(check).run(value);
}

}  // namespace tensorbus::detail
