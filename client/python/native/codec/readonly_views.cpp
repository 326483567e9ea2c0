#include "client/python/native/codec/readonly_views.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include <tensorbus/error.h>

#include "client/python/native/support/gil.h"

namespace tensorbus::python {
namespace {

// Views of one storage that see each other's writes.
struct ViewGroup {
  std::vector<PyTensor*> views;
  std::uint32_t number = 0;  // Among the groups of its storage.
  // Both are set if a framework that may write has any of the views.
  std::shared_ptr<const PrivatePages> pages;
  Span covered;
  bool is_copied = false;

  void add(PyTensor& view) {
    views.push_back(&view);
    if (!view.as_seen) return;
    const Span more = view.as_seen->covered;
    if (!pages) pages = view.page_set->map(view.tensor.storage());
    if (more.begin == more.end) return;
    covered = covered.begin == covered.end
                  ? more
                  : Span{std::min(covered.begin, more.begin), std::max(covered.end, more.end)};
  }

  [[nodiscard]] bool is_written() const {
    if (covered.begin == covered.end) return false;
    return pages->is_written(covered.begin - reinterpret_cast<Address>(pages->data()),
                             covered.end - covered.begin);
  }
};

std::vector<ViewGroup> group_by_pages(std::span<PyTensor* const> views) {
  // A view that no receiving call made, as in a broadcast, has only its number.
  using PagesKey = std::pair<const PageSet*, std::uint32_t>;
  std::unordered_map<Storage, std::map<PagesKey, std::size_t>> indexes;
  std::vector<ViewGroup> groups;
  for (PyTensor* view : views) {
    const PagesKey key(view->page_set.get(), view->page_set ? 0 : view->tensor.flags().private_pages);
    auto& of_storage = indexes[view->tensor.storage()];
    const auto [index, is_new] = of_storage.try_emplace(key, groups.size());
    if (is_new) groups.emplace_back().number = static_cast<std::uint32_t>(of_storage.size() - 1);
    groups[index->second].add(*view);
  }
  return groups;
}

void find_groups_to_copy(std::vector<ViewGroup>& groups, const Bus& bus, std::optional<bool> copy) {
  const WithoutGil released;
  for (ViewGroup& group : groups) {
    if (!group.pages) continue;
    // Another broker's storage is copied anyway, and one copy of it would join its groups.
    group.is_copied = copy.value_or(false) ||
                      (group.number > 0 && bus_of(group.pages->storage())->broker_id() != bus.broker_id());
    if (group.is_copied || !group.is_written()) continue;
    if (copy == false) {
      throw Error(ErrorCode::invalid_argument,
                  "this process has written to a readonly tensor in it, and the call forbids a copy");
    }
    group.is_copied = true;
  }
}

}  // namespace

std::vector<PyTensor*> choose_views_to_copy(std::span<PyTensor* const> views, const Bus& bus,
                                            std::optional<bool> copy) {
  if (views.empty()) return {};
  std::vector<ViewGroup> groups = group_by_pages(views);
  find_groups_to_copy(groups, bus, copy);
  std::vector<PyTensor*> copied;
  for (const ViewGroup& group : groups) {
    for (PyTensor* view : group.views) {
      TensorFlags flags = view->tensor.flags();
      if (group.is_copied && view->as_seen) {
        copied.push_back(view);
      } else if (std::exchange(flags.private_pages, group.number) != group.number) {
        view->tensor = view->tensor.with_flags(flags);
      }
    }
  }
  return copied;
}

}  // namespace tensorbus::python
